#!/bin/sh
# Usage: serve.sh SERVICE. Containers and plain processes both start here, so they are set up alike.
# The caller gives the secrets of make-secrets.sh, TLS_FOLDER, and any address that differs.
set -eu
: "${BIND:=0.0.0.0}"
certificate=$TLS_FOLDER/tls.crt key=$TLS_FOLDER/tls.key

case $1 in
s3)
    # Without keys SeaweedFS serves everyone. Only its S3 port checks the S3 keys, so the ports behind
    # it stay on loopback, and ask for a signed token (HTTP) or the certificate (gRPC).
    export AWS_ACCESS_KEY_ID="${S3_ACCESS_KEY:?}" AWS_SECRET_ACCESS_KEY="${S3_SECRET_KEY:?}"
    for use in SIGNING SIGNING_READ FILER_SIGNING FILER_SIGNING_READ; do
        export "WEED_JWT_${use}_KEY=${S3_SIGNING_KEY:?}"
    done
    export WEED_GRPC_CA="$certificate"
    for part in MASTER VOLUME FILER S3 CLIENT; do
        export "WEED_GRPC_${part}_CERT=$certificate" "WEED_GRPC_${part}_KEY=$key"
    done
    export WEED_MASTER_VOLUME_GROWTH_COPY_1=1
    port=${S3_PORT:-8333}
    exec weed -logtostderr server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -disableHttp \
        -master.telemetry=false -master.electionTimeout=1s -master.volumeSizeLimitMB=1024 \
        -master.port=$((port + 1)) -master.port.grpc=$((port + 2)) \
        -volume.port=$((port + 3)) -volume.port.grpc=$((port + 4)) \
        -volume.max=0 -volume.preStopSeconds=0 \
        -filer.port=$((port + 5)) -filer.port.grpc=$((port + 6)) -filer.localSocket=filer.sock \
        -s3 -s3.ip.bind="$BIND" -s3.port="$port" -s3.port.grpc=$((port + 7)) \
        -s3.localSocket=s3.sock -s3.port.iceberg=0 -s3.iam=false
    ;;
*)
    echo "There is no service '$1'." >&2
    exit 2
    ;;
esac
