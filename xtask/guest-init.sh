#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a QEMU guest. It runs the live tests that /suite/selected lists.
/bin/busybox --install -s /busybox
export PATH=/usr/bin:/bin:/busybox

# pivot_root and mount namespaces need a root that is not the initramfs itself.
if [ ! -e /moved ]; then
    mkdir /new
    mount -t tmpfs -o size=90% root /new
    for entry in /*; do
        [ "$entry" = /new ] || cp -a "$entry" /new
    done
    touch /new/moved
    exec switch_root /new /init
fi

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
ip link set lo up
export TRACER_TEST_BINARY=/suite/tracer TRACER_TEST_PROGRAMS=/suite/programs TRACER_TEST_EMULATED=1
# The tests that trace the whole machine are marked as ignored, so that they run only here.
RUSTC_BOOTSTRAP=1 xargs /suite/tests -Zunstable-options --report-time --test-threads=1 --color=never \
    --include-ignored --exact < /suite/selected
echo "guest status: $?"
poweroff -f
