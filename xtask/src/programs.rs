//! Builds the programs that the tests, the benchmark and the demo trace.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    arch::Arch,
    packages,
    shell::{self, Run, target_dir, workspace},
    vm,
};

/// The flags of an ordinary optimised build. `-fno-builtin` keeps every `malloc` call as written.
pub const FLAGS: &str =
    "-O2 -g -fomit-frame-pointer -fno-builtin -pthread -Wall -Wextra -Werror -Wno-unused-parameter";
pub const JAVAC: &str = "javac -Xlint:all -Werror -d .";
const JEMALLOC: &str = "/usr/lib/x86_64-linux-gnu/libjemalloc_pic.a";
const JEMALLOC_API: &str = "malloc calloc realloc free aligned_alloc posix_memalign memalign valloc \
                            mallocx rallocx xallocx dallocx sdallocx";

/// Each output, its compiler and source, and further arguments.
const BUILDS: &[(&str, &str, &str, &str)] = &[
    ("threads", "gcc", "threads.c", ""),
    ("processes", "gcc", "processes.c", ""),
    ("gate_target", "gcc", "gate_target.c", "-Wl,-rpath,$ORIGIN"),
    ("gate_target-fixed", "gcc", "gate_target.c", "-no-pie -static -Wl,--no-warnings"),
    ("gate_target-musl", "musl-gcc", "gate_target.c", "-Wl,-rpath,$ORIGIN"),
    ("attached", "gcc", "attached.c", "-Wl,-rpath,$ORIGIN"),
    ("attached-static", "gcc", "attached.c", "-static -Wl,--no-warnings"),
    ("docker_filter", "gcc", "docker_filter.c", ""),
    ("event_load", "gcc", "event_load.c", ""),
    ("growth", "gcc", "growth.c", ""),
    ("subtle_growth", "gcc", "subtle_growth.c", ""),
    ("heap_shapes", "gcc", "heap_shapes.c", ""),
    ("heap_shapes-fixed", "gcc", "heap_shapes.c", "-no-pie -static"),
    ("heap_shapes-musl", "musl-gcc", "heap_shapes.c", ""),
    ("long_names", "g++", "long_names.cpp", "-std=c++17"),
    ("page_cases", "gcc", "page_cases.c", ""),
    ("heap_types", "g++", "heap_types.cpp", "-std=c++17"),
    ("libstub.so", "gcc", "jemalloc_stub.c", "-shared -fPIC -Wl,-soname,libjemalloc.so.2"),
    ("pools", "gcc", "pools.c", ""),
    ("pool_class", "g++", "pool_class.cpp", "-std=c++17"),
    ("service", "gcc", "service.c", ""),
    ("growth-musl", "musl-gcc", "growth.c", ""),
    ("service-musl", "musl-gcc", "service.c", ""),
    ("mapping_calls", "gcc", "mapping_calls.c", ""),
    ("busy_service", "gcc", "busy_service.c", ""),
    ("family", "gcc", "family.c", ""),
    ("sizes", "gcc", "sizes.c", ""),
    ("stacks", "gcc", "stacks.c", "-Wl,-rpath,$ORIGIN"),
    ("stacks-other-build", "gcc", "stacks.c", "-O1 -no-pie"),
    ("stacks-no-build-id", "gcc", "stacks.c", "-Wl,--build-id=none"),
    ("stacks-static", "gcc", "stacks.c", "-static -Wl,--no-warnings"),
    (
        "stacks-debug-frame",
        "gcc",
        "stacks.c",
        "-static -Wl,--no-warnings -fno-asynchronous-unwind-tables",
    ),
    ("stacks-dwo", "gcc", "stacks.c", "-gsplit-dwarf"),
    ("stacks-dwo4", "gcc", "stacks.c", "-gsplit-dwarf -gdwarf-4"),
    ("stacks-dwp", "gcc", "stacks.c", "-gsplit-dwarf -gdwarf-4"),
    ("python_shared", "gcc", "python_shared.c", "-l:libpython3.11.so.1.0"),
    ("libplugin_a.so", "gcc", "plugin.c", "-shared -fPIC -DNAME=plugin_a -DSIZE=11"),
    ("libplugin_b.so", "gcc", "plugin.c", "-shared -fPIC -DNAME=plugin_b -DSIZE=22"),
    ("undisturbed", "gcc", "undisturbed.c", "-Wl,-rpath,$ORIGIN"),
    ("undisturbed-static", "gcc", "undisturbed.c", "-static -Wl,--no-warnings"),
    ("hazards", "gcc", "hazards.c", "-Wl,-rpath,$ORIGIN"),
    ("hazards-static", "gcc", "hazards.c", "-static -Wl,--no-warnings"),
    ("libhazard.so", "gcc", "hazard_library.c", "-shared -fPIC -Wl,-rpath,$ORIGIN/private"),
    ("demo-asan", "gcc", "demo.c", "-fsanitize=address"),
    ("scale", "gcc", "scale.c", ""),
    ("hostile", "gcc", "hostile.c", "-Wl,-rpath,$ORIGIN"),
    ("libmany_jumps.so", "gcc", "many_jumps.c", "-shared -fPIC"),
    ("lost", "gcc", "lost.c", ""),
    ("lost-unoptimized", "gcc", "lost.c", "-O0"),
    ("lost-musl", "musl-gcc", "lost.c", ""),
    ("lost-static", "gcc", "lost.c", "-static"),
    ("grown_service", "g++", "grown_service.cpp", "-std=c++17"),
    ("gtest_suite", "g++", "gtest_suite.cpp", "-std=c++17 -lgtest -lgtest_main"),
    ("catch2_suite", "g++", "catch2_suite.cpp", "-std=c++17 -O0 -lCatch2WithMain"),
    ("tiny_allocator", "gcc", "tiny_allocator.c", ""),
    ("demo", "gcc", "demo.c", ""),
    ("tagged_pointers", "gcc", "tagged_pointers.c", ""),
    ("calls", "gcc", "calls.c", ""),
    ("calls-static", "gcc", "calls.c", "-static"),
    ("calls-musl", "musl-gcc", "calls.c", ""),
    ("calls-musl-static", "musl-gcc", "calls.c", "-static"),
    ("calls-je_", "gcc", "calls.c", "-DPREFIX=je_ libje_.a -lm"),
    ("calls-_rjem_", "gcc", "calls.c", "-DPREFIX=_rjem_ lib_rjem_.a -lm -static"),
    ("newer_calls", "gcc", "newer_calls.c", "-Wl,-rpath,$ORIGIN"),
    ("newer_calls-own", "gcc", "newer_calls.c", "-DOWN_ALLOCATOR"),
    ("operators", "g++", "operators.cpp", "-std=c++17"),
    ("operators-static", "g++", "operators.cpp", "-std=c++17 -static"),
];

/// The sources that the tests in an aarch64 guest need.
const FOR_AARCH64: &str = "attached.c calls.c demo.c event_load.c gate_target.c growth.c hazard_library.c hazards.c \
                           heap_shapes.c heap_types.cpp lost.c mapping_calls.c operators.cpp plugin.c pool_class.cpp pools.c \
                           processes.c sizes.c stacks.c tagged_pointers.c threads.c tiny_allocator.c undisturbed.c";

pub fn sources() -> PathBuf {
    workspace().join("tests/programs")
}

fn folder() -> Result<PathBuf> {
    let folder = target_dir().join("programs");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// A command that runs in the output folder.
fn tool(line: &str) -> Result<Command> {
    Ok(shell::tool(line, folder()?))
}

fn compile(output: &str, compiler: &str, source: &str, more: &str) -> Result<PathBuf> {
    tool(&format!("{compiler} {FLAGS} -o {output}"))?
        .arg(sources().join(source))
        .args(more.split_whitespace())
        .run()?;
    Ok(folder()?.join(output))
}

/// Builds one program that needs nothing but a C compiler.
pub fn build_plain(name: &str) -> Result<PathBuf> {
    compile(name, "gcc", &format!("{name}.c"), "")
}

/// Builds one of the programs of the tests.
pub fn build(name: &str) -> Result<PathBuf> {
    let (output, compiler, source, more) =
        BUILDS.iter().find(|it| it.0 == name).context("no such program")?;
    compile(output, compiler, source, more)
}

/// Builds all that the tests need, and returns their folder.
pub fn build_all() -> Result<PathBuf> {
    let folder = folder()?;
    for prefix in ["je_", "_rjem_"] {
        let renames = JEMALLOC_API
            .split_whitespace()
            .map(|name| format!("--redefine-sym={name}={prefix}{name}"));
        tool(&format!("objcopy --strip-debug {JEMALLOC} lib{prefix}.a"))?.args(renames).run()?;
    }
    for (output, compiler, source, more) in BUILDS {
        compile(output, compiler, source, more)?;
    }
    for (output, more) in
        [("rust_app", ""), ("rust_app-jemalloc", "--cfg=jemalloc -L. -lstatic=_rjem_")]
    {
        let line = format!("clippy-driver --edition=2024 -O -g -Dwarnings -o {output} {more}");
        tool(&line)?.arg(sources().join("rust_app.rs")).run()?;
    }
    for (output, more) in [("rust_suite", "-g"), ("rust_suite-optimized", "-O -g")] {
        let line = format!("clippy-driver --edition=2024 --test -Dwarnings -o {output} {more}");
        tool(&line)?.arg(sources().join("rust_suite.rs")).run()?;
    }
    tool("go build -o go_app")?
        .arg(sources().join("go_app.go"))
        .env("GOCACHE", target_dir().join("go"))
        .run()?;
    for script in ["workload.sql", "python_frames.py", "python_service.py", "node_service.js"] {
        fs::copy(sources().join(script), folder.join(script))?;
    }
    tool(JAVAC)?.arg(sources().join("JavaService.java")).run()?;
    for (version, python) in packages::pythons()? {
        tool("ln --symbolic --force")?.arg(python).arg(format!("conda-python{version}")).run()?;
    }
    let newer = packages::newer_allocators()?;
    for name in ["mimalloc", "tcmalloc_minimal"] {
        fs::copy(newer.join(format!("lib{name}.so")), folder.join(format!("lib{name}-conda.so")))?;
    }
    // Installing the package would start a server.
    let nginx = packages::unpacked("nginx", &["^nginx$"])?.join("usr/sbin/nginx");
    fs::copy(nginx, folder.join("nginx"))?;
    strip_variants(&folder)?;
    Ok(folder)
}

/// Builds the programs for an aarch64 guest, with pointer authentication, and returns their folder.
pub fn build_for_aarch64() -> Result<PathBuf> {
    packages::install(packages::CROSS_COMPILER)?;
    let (folder, system) = (target_dir().join("programs-aarch64"), vm::aarch64_system()?);
    fs::create_dir_all(&folder)?;
    let specs = fs::read_to_string(system.join("usr/lib/aarch64-linux-musl/musl-gcc.specs"))?;
    let (specs, root) =
        (specs.replace("-L/usr/", "-L/lib/aarch64-linux-musl -L/usr/"), system.display());
    let specs =
        specs.replace("/usr/", &format!("{root}/usr/")).replace("-L/lib", &format!("-L{root}/lib"));
    fs::write(folder.join("musl.specs"), specs)?;
    let is_wanted = |source, more: &str| {
        FOR_AARCH64.split_whitespace().any(|it| it == source)
            && !more.contains("_.a")
            && !more.contains("-fsanitize")
    };
    for &(output, compiler, source, more) in BUILDS.iter().filter(|it| is_wanted(it.2, it.3)) {
        let compiler = Arch::Aarch64.tool(if compiler == "musl-gcc" {
            "gcc -specs=musl.specs -mno-outline-atomics"
        } else {
            compiler
        });
        shell::tool(
            &format!("{compiler} {FLAGS} -mbranch-protection=standard -o {output}"),
            &folder,
        )
        .arg("-idirafter")
        .arg(system.join("usr/include/aarch64-linux-gnu"))
        .arg(sources().join(source))
        .args(more.split_whitespace())
        .run()?;
    }
    for script in ["python_frames.py", "python_service.py"] {
        fs::copy(sources().join(script), folder.join(script))?;
    }
    Ok(folder)
}

/// Makes a copy of the `stacks` program for each place in which symbols can be stored.
fn strip_variants(folder: &Path) -> Result<()> {
    for line in [
        "objcopy --only-keep-debug stacks stacks.debug",
        "objcopy --strip-all stacks stacks-stripped",
        "objcopy --strip-all stacks-static stacks-static-stripped",
        "objcopy --add-gnu-debuglink=stacks.debug stacks-stripped stacks-debuglink",
        "objcopy --only-keep-debug stacks-no-build-id stacks-no-build-id.debug",
        "objcopy --strip-all --add-gnu-debuglink=stacks-no-build-id.debug stacks-no-build-id stacks-checksum",
        "objcopy --compress-debug-sections=zlib stacks stacks-zlib",
        "objcopy --compress-debug-sections=zstd stacks stacks-zstd",
        "cp stacks stacks-dwz",
        "cp stacks stacks-dwz-twin",
        "dwz --multifile stacks.dwz stacks-dwz stacks-dwz-twin",
        "dwp -e stacks-dwp",
        "rm stacks-dwp-stacks.dwo",
        "objcopy --strip-debug stacks.debug stacks.mini",
        "xz --force stacks.mini",
        "objcopy --add-section=.gnu_debugdata=stacks.mini.xz stacks-stripped stacks-minidebuginfo",
    ] {
        tool(line)?.run()?;
    }
    let rename = OsString::from_vec(b"--redefine-sym=leaf=x;y \"<script>\x1b[31m\xfe 9".to_vec());
    tool("objcopy --strip-debug stacks stacks-odd")?.arg(rename).run()?;
    let notes = tool("readelf --notes stacks")?.read()?;
    let id = notes
        .split("Build ID: ")
        .nth(1)
        .and_then(|rest| rest.lines().next())
        .context("no build id")?;
    let by_build_id = folder.join("debug/.build-id").join(&id[..2]);
    fs::create_dir_all(&by_build_id)?;
    fs::copy(folder.join("stacks.debug"), by_build_id.join(format!("{}.debug", &id[2..])))?;
    Ok(())
}
