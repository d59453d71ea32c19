#!/bin/sh
# Runs a command on "alpha", one of two hosts that are made of namespaces. Start it with
# `unshare --map-root-user --net --uts --mount`, in an empty folder.
#
# "beta" has its own network, name, clock and temporary folder, and cannot see the folder that HIDDEN names. `./to-beta` stands in
# for ssh, and writes each command line that it is given to `remote-commands`.
set -eu
hostname alpha
ip link set lo up
unshare --net --uts --mount --time --monotonic 1000000 --fork --kill-child sleep 3600 &
holder=$!
trap 'kill -KILL $holder' EXIT
until beta=$(tr -d ' ' < "/proc/$holder/task/$holder/children") && [ -n "$beta" ]; do sleep 0.01; done
enter="$(command -v nsenter) --target $beta --net --uts --mount --time"

ip link add a0 type veth peer name b0 netns "$beta"
ip address add 10.77.0.1/24 dev a0
ip link set a0 up
$enter sh -ec 'hostname beta; ip link set lo up; ip address add 10.77.0.2/24 dev b0; ip link set b0 up'
mkdir beta-tmp
$enter mount -t tmpfs none "$HIDDEN"

cat > to-beta <<END
#!/bin/sh
shift
echo "\$*" >> "$PWD/remote-commands"
exec $enter env -i PATH="$PATH" HOME=/nonexistent TMPDIR="$PWD/beta-tmp" sh -c "\$*"
END
chmod +x to-beta
printf 'localhost slots=1\n10.77.0.2 slots=1\n' > hosts
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_plm_rsh_agent="$PWD/to-beta"
export OMPI_MCA_btl=self,tcp OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_rtc=^hwloc

status=0
"$@" || status=$?

# What is left on either host, but for this script and its holder. Open MPI's own daemon outlives a cut link.
sleep 1
for process in /proc/[0-9]*; do
    case $(readlink "$process/ns/net" 2> /dev/null) in
        "$(readlink /proc/$$/ns/net)" | "$(readlink "/proc/$beta/ns/net")")
            name=$(cat "$process/comm" 2> /dev/null) || continue
            case $name in
                sh | sleep | unshare) ;;
                orted) kill -KILL "${process#/proc/}" || true ;;
                *) echo "left behind: $name" >&2 ;;
            esac
    esac
done
exit $status
