#!/bin/sh
# Installs a staged Lazuli and its unit on the node whose root folder is at HOST, from a pod that shares its processes.
# The snapshotter runs outside the pod, so the pod can go without harm to any container. Run again, it changes nothing.
set -eu
host=${1:?usage: install-node.sh HOST}
staged=$(dirname "$0")/..
build=/opt/lazuli/$(cat "$staged/BUILD")
changed=

on_node() { nsenter --target 1 --mount -- "$@"; }

# put PATH MODE: replaces the node's file with standard input, if that differs.
put() {
  mkdir -p "$(dirname "$host$1")"
  (umask 077 && cat >"$host$1.new")
  chmod "$2" "$host$1.new"
  cmp -s "$host$1.new" "$host$1" || changed=yes
  mv "$host$1.new" "$host$1"
}

if [ ! -d "$host$build" ]; then
  mkdir -p "$host/opt/lazuli"
  rm -rf "$host$build.new"
  cp -R "$staged" "$host$build.new"
  mv "$host$build.new" "$host$build"
fi
# A build that cannot run on this node must not replace one that can.
on_node "$build/node" "$build/dist/lazuli.cjs" doctor

put /usr/local/bin/lazuli 755 <<END
#!/bin/sh
exec $build/node $build/dist/lazuli.cjs "\$@"
END
put /etc/systemd/system/lazuli-snapshotter.service 644 <"$staged/deploy/lazuli-snapshotter.service"
if [ -n "${LAZULI_FLAGS+set}" ]; then
  # The operator's own lines stay. They may hold a proxy's password.
  put /etc/default/lazuli 600 <<END
$(grep -sv '^[[:space:]]*LAZULI_FLAGS=' "$host/etc/default/lazuli" || true
  printf LAZULI_FLAGS=%s "$LAZULI_FLAGS" | tr '\n' ' ')
END
fi

# The mark outlives a pod that dies between the change and the restart.
[ -z "$changed" ] || touch "$host/opt/lazuli/restart"
on_node systemctl daemon-reload
on_node systemctl enable lazuli-snapshotter.service
if [ -e "$host/opt/lazuli/restart" ]; then
  on_node systemctl restart lazuli-snapshotter.service
else
  on_node systemctl start lazuli-snapshotter.service
fi
for old in "$host"/opt/lazuli/*; do
  [ "$old" = "$host$build" ] || rm -rf "$old"
done
