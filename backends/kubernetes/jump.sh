# The jump pod's command. It forwards connections to port 22, and runs nothing for anybody.
mkdir -p /run/sshd
# OpenSSH 9.8 bans an address after failed logins. Behind a node port, strangers share the server's.
set -- -o PerSourcePenalties=no
/usr/sbin/sshd -t -f /dev/null -h /keys/host_key "$@" 2>/dev/null || set --
exec /usr/sbin/sshd -D -e -f /dev/null -p 22 -h /keys/host_key \
    -o AuthorizedKeysFile=/keys/authorized_keys -o StrictModes=no -o AuthenticationMethods=publickey \
    -o PermitRootLogin=prohibit-password -o MaxSessions=0 -o AllowTcpForwarding=local \
    -o AllowStreamLocalForwarding=no -o 'PermitOpen=*:22' -o MaxStartups=200 -o ClientAliveInterval=60 \
    -o LogLevel=ERROR "$@"
