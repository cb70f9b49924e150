#!/bin/sh
# Usage: make-secrets.sh FOLDER. Makes the stack's passwords and its TLS key, once.
set -eu
folder=${1:?Give the folder to write to, such as infra/secrets}
if [ -e "$folder/stack.env" ]; then
    echo "$folder already holds secrets, which are kept."
    exit
fi
mkdir -p "$folder"
chmod 700 "$folder"

# One self-signed certificate is both the authority and every member's identity.
openssl req -x509 -newkey rsa:3072 -nodes -days 3650 -subj /CN=spermflow \
    -addext subjectAltName=IP:127.0.0.1 -keyout "$folder/tls.key" -out "$folder/tls.crt" 2>/dev/null
# The folder keeps others out. A container's user must be able to read the two files mounted from it.
chmod 644 "$folder/tls.key" "$folder/tls.crt"

umask 077
for name in POSTGRES_PASSWORD PREFECT_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY S3_SIGNING_KEY; do
    value=$(openssl rand -hex 20)
    echo "$name=$value"
done >"$folder/partial"
mv "$folder/partial" "$folder/stack.env"
echo "Wrote secrets to $folder."
