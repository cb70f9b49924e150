#!/bin/sh
# PostgreSQL on loopback, with its data in the working folder. It reads the variables that the
# official image reads, and PGPORT.
set -eu
umask 077
# Debian keeps the server's programs off the path. The newest version comes first.
for programs in $(ls -dv /usr/lib/postgresql/*/bin 2>/dev/null); do
    PATH=$programs:$PATH
done

as_owner=
if [ "$(id -u)" = 0 ]; then
    # PostgreSQL refuses to run as root.
    chown postgres .
    as_owner="setpriv --reuid=postgres --regid=postgres --clear-groups"
fi

if [ ! -d data ]; then
    rm -rf new
    echo "${POSTGRES_PASSWORD:?}" | $as_owner tee password >/dev/null
    $as_owner initdb -D new -U "$POSTGRES_USER" --pwfile=password --auth=scram-sha-256 \
        --encoding=UTF8 --no-locale
    rm password
    echo "CREATE DATABASE $POSTGRES_DB" | $as_owner postgres --single -D new postgres
    mv new data
fi
exec $as_owner postgres -D data -c listen_addresses=127.0.0.1 -c unix_socket_directories=
