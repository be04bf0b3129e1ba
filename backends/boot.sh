# Runs as root at a machine's boot, perhaps at every one. $user, $key and $needs_docker come before it.
# A step that fails stops nothing: the server can say what is missing only once it has signed in.

install_packages() {
    if command -v apt-get >/dev/null; then
        # Unattended upgrades often hold the locks at first boot.
        for _ in 1 2 3 4 5; do
            apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy -o DPkg::Lock::Timeout=120 "$@" &&
                return
            sleep 5
        done
    else
        dnf install -qy "$@" || yum install -qy "$@"
    fi
}

install_docker() {
    if command -v apt-get >/dev/null; then install_packages docker.io; else install_packages docker; fi
}

install_gpu_toolkit() {
    source=https://nvidia.github.io/libnvidia-container
    if command -v apt-get >/dev/null; then
        keyring=/usr/share/keyrings/nvidia-container-toolkit.asc
        curl -fsSL "$source/gpgkey" -o "$keyring"
        echo "deb [signed-by=$keyring] $source/stable/deb/\$(ARCH) /" |
            tee /etc/apt/sources.list.d/nvidia-container-toolkit.list
    else
        curl -fsSL "$source/stable/rpm/nvidia-container-toolkit.repo" -o /etc/yum.repos.d/nvidia-container-toolkit.repo
    fi
    install_packages nvidia-container-toolkit
    systemctl try-restart docker
}

id "$user" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash --password '*' "$user"
command -v python3 >/dev/null || install_packages python3
# The agent formats and mounts volumes.
echo "$user ALL=(ALL) NOPASSWD:ALL" | tee /etc/sudoers.d/dstackd >/dev/null
# Some images forbid forwarding. No option of a key keeps a gateway from creating Unix sockets.
printf '%s\n' "AllowTcpForwarding yes" "AllowStreamLocalForwarding local" |
    tee /etc/ssh/sshd_config.d/dstackd.conf >/dev/null
systemctl try-reload-or-restart ssh.service || systemctl try-reload-or-restart sshd.service

if [ "$needs_docker" = yes ]; then
    command -v docker >/dev/null || install_docker
    if command -v nvidia-smi >/dev/null && ! command -v nvidia-container-runtime-hook >/dev/null; then
        install_gpu_toolkit
    fi
    systemctl enable --now docker
    usermod --append --groups docker "$user"
fi

# Last, so that the server's first session finds all of the above in place.
keys=$(getent passwd "$user" | cut -d: -f6)/.ssh/authorized_keys
umask 077
mkdir -p "${keys%/*}"
grep -qxF "$key" "$keys" 2>/dev/null || printf '\n%s\n' "$key" >>"$keys"
chown "$user" "${keys%/*}" "$keys"
