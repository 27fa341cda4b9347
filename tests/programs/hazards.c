/* Does the things that are known to break tracers which are loaded into their target. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>

#define SELF "/proc/self/exe"

static char *const leaking[] = {"hazards", "leaks", "7", NULL};
static atomic_bool stopping;

FRAME static void leaks(long blocks) {
    while (blocks--) keep(malloc(200));
}

static void reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_and_leak(void) {
    pid_t child = fork();
    if (child == 0) {
        leaks(7);
        _exit(0);
    }
    reap(child);
}

static void spawn(const char *program, char *const *arguments, char *const *environment) {
    pid_t child;
    CHECK(posix_spawn(&child, program, NULL, NULL, arguments, environment) == 0);
    reap(child);
}

static void *keep_busy(void *unused) {
    while (!stopping) {
        verify_block();
        usleep(20);
    }
    return unused;
}

static void forks_among_threads(long children) {
    pthread_t threads[] = {start(keep_busy, NULL), start(keep_busy, NULL), start(keep_busy, NULL)};
    while (children--) fork_and_leak();
    stopping = 1;
    for (size_t at = 0; at < COUNT(threads); at++) join(threads[at]);
}

static void *spawn_ten(void *unused) {
    for (int round = 0; round < 10; round++) spawn(SELF, leaking, environ);
    return unused;
}

static void spawns_from_threads(long unused) {
    pthread_t threads[] = {start(spawn_ten, NULL), start(spawn_ten, NULL), start(spawn_ten, NULL)};
    for (size_t at = 0; at < COUNT(threads); at++) join(threads[at]);
}

/* Starts itself in six ways, each with no environment. */
static void execs_every_way(long unused) {
    char *const empty[] = {NULL};
    spawn(SELF, leaking, empty);
    for (volatile int way = 0; way < 5; way++) {
        pid_t child = way == 0 ? vfork() : fork();
        if (child == 0) {
            if (way == 0) execve(SELF, leaking, empty);
            if (way == 1 && clearenv() == 0) execv(SELF, leaking);
            if (way == 2) fexecve(open(SELF, O_RDONLY | O_CLOEXEC), leaking, empty);
            if (way == 3) syscall(SYS_execve, SELF, leaking, NULL);
            if (way == 4) syscall(SYS_execveat, open("/proc/self", O_PATH), "exe", leaking, empty, 0);
            _exit(97);
        }
        reap(child);
    }
}

static void survives_failed_execs(long unused) {
    int first_free = dup(0);
    close(first_free);
    CHECK(execv("/no/such/program", leaking) == -1 && errno == ENOENT);
    CHECK(execv("/etc/passwd", leaking) == -1 && errno == EACCES);
    CHECK(execv("/", leaking) == -1 && errno == EACCES);
    CHECK(dup(0) == first_free);
    leaks(7);
}

static void closes_every_descriptor(long unused) {
    for (int fd = 0; fd < 1024; fd++) close(fd);
    CHECK(chdir("/") == 0);
    churn(2000, 64);
    fork_and_leak();
    spawn(SELF, leaking, environ);
    CHECK(open("/dev/null", O_RDONLY) == 0);
    leaks(7);
}

/* Any second thread would make the `unshare` fail, and would be killed by the signal. */
static void needs_to_be_alone(long unused) {
    sigset_t wanted;
    leaks(7);
    CHECK(unshare(CLONE_VM) == 0);
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGUSR1);
    CHECK(sigwaitinfo(&wanted, NULL) == SIGUSR1);
}

static void leaves_the_network(long unused) {
    CHECK(unshare(CLONE_NEWNET) == 0);
    fork_and_leak();
    spawn(SELF, leaking, environ);
}

/* The loader ignores LD_PRELOAD while the real and the effective user differ. */
static void runs_with_two_users(long unused) {
    CHECK(setresuid(65534, 0, 0) == 0);
    spawn("./undisturbed", (char *[]){"undisturbed", "describes_itself", NULL}, (char *[]){NULL});
}

static void runs_as(long uid) {
    CHECK(geteuid() == uid);
    leaks(7);
}

static void *call(void *library, const char *name) {
    CHECK(library);
    void (*function)(void) = (void (*)(void))dlsym(library, name);
    CHECK(function);
    function();
    return keep(library);
}

static void *use_storage(void *library) {
    return call(library, "touches_storage");
}

static int leak_under_loader_lock(struct dl_phdr_info *info, size_t size, void *unused) {
    leaks(1);
    return 1;
}

static void *iterate_libraries(void *unused) {
    for (int round = 0; round < 700; round++) dl_iterate_phdr(leak_under_loader_lock, NULL);
    return unused;
}

static void allocates_in_the_loader(long unused) {
    pthread_t iterating = start(iterate_libraries, NULL);
    for (int round = 0; round < 20; round++) {
        void *library = dlopen("libhazard.so", RTLD_NOW);
        CHECK(library && !dlsym(library, "absent") && dlerror());
        join(start(use_storage, library));
        CHECK(dlclose(library) == 0);
    }
    join(iterating);
}

/* Only the library has a RUNPATH that leads to its neighbour. */
static void follows_runpath(long unused) {
    CHECK(!dlopen("libneighbour.so", RTLD_NOW));
    call(dlopen("libhazard.so", RTLD_NOW), "opens_neighbour");
}

FRAME static void binds_deeply(long unused) {
    call(dlopen("libhazard.so", RTLD_NOW | RTLD_DEEPBIND), "library_allocates");
}

void *__libc_malloc(size_t size);
void __libc_free(void *block);

FRAME static void opens_a_namespace(long unused) {
    call(dlmopen(LM_ID_NEWLM, "libhazard.so", RTLD_NOW), "library_allocates");
}

FRAME static void uses_inner_names(long unused) {
    free(keep(__libc_malloc(10)));
    __libc_free(keep(malloc(20)));
    keep(__libc_malloc(32));
}

static void exits_among_threads(long unused) {
    for (int at = 0; at < 4; at++) start(keep_busy, NULL);
    leaks(7);
    usleep(20000);
    exit(0);
}

static ucontext_t scheduler, fibers[2];

FRAME static void fiber(int number) {
    for (;;) {
        leaks(1);
        swapcontext(&fibers[number], &scheduler);
    }
}

/* Each stack lies just below a page that cannot be read. */
static void switches_fibers(long rounds) {
    for (volatile int at = 0; at < 2; at++) {
        char *stack = mmap(NULL, 69632, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(stack != MAP_FAILED && mprotect(stack + 65536, 4096, PROT_NONE) == 0);
        getcontext(&fibers[at]);
        fibers[at].uc_stack = (stack_t){.ss_sp = stack, .ss_size = 65536};
        makecontext(&fibers[at], (void (*)(void))fiber, 1, at);
    }
    for (volatile long round = 0; round < rounds; round++) swapcontext(&scheduler, &fibers[round % 2]);
}

/* Installs a filter that gives `verdict` for one system call, and allows the others. */
static void forbid(unsigned number, unsigned verdict) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, verdict),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(filter), filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) == 0);
}

static void work_and_start_children(void) {
    churn(2000, 64);
    leaks(7);
    fork_and_leak();
    spawn(SELF, leaking, environ);
}

static void dies_at_call(long number) {
    forbid(number, SECCOMP_RET_KILL_PROCESS);
    work_and_start_children();
}

static void fails_at_call(long number) {
    forbid(number, SECCOMP_RET_ERRNO | EPERM);
    work_and_start_children();
}

/* Overwrites the memory that it shares with the tracer. An odd seed spares the counters and flags
 * that come before the rings. */
static void scribbles(long seed) {
    unsigned long start, end, offset;
    char line[512];
    int found = 0;
    churn(500, 64);
    srandom(seed);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (!strstr(line, " rw-s ") || !strstr(line, "memfd:tracer-")) continue;
        CHECK(sscanf(line, "%lx-%lx %*s %lx", &start, &end, &offset) == 3);
        for (start += seed % 2 && offset == 0 ? 4096 : 0; start < end; start++) *(volatile char *)start = (char)random();
        found++;
    }
    CHECK(found);
    say("scribbled\n");
    usleep(50000);
    churn(500, 64);
}

/* Does everything for which the gate waits for the tracer, until standard input ends. With a nonzero
 * argument it also starts a static program. */
static void needs_the_tracer(long starts_static) {
    say("ready\n");
    do {
        pthread_t thread = start(keep_busy, NULL);
        churn(100, 64);
        fork_and_leak();
        spawn(SELF, leaking, environ);
        if (starts_static) spawn("./calls-static", (char *[]){"calls", "resizing", NULL}, environ);
        CHECK(dlclose(call(dlopen("libhazard.so", RTLD_NOW), "library_allocates")) == 0);
        stopping = 1;
        join(thread);
        stopping = 0;
    } while (poll(&(struct pollfd){.events = POLLIN}, 1, 0) == 0);
    say("unharmed\n");
}

MAIN(SCENARIO(leaks), SCENARIO(forks_among_threads), SCENARIO(spawns_from_threads),
     SCENARIO(execs_every_way), SCENARIO(survives_failed_execs), SCENARIO(closes_every_descriptor),
     SCENARIO(needs_to_be_alone), SCENARIO(leaves_the_network), SCENARIO(runs_with_two_users),
     SCENARIO(allocates_in_the_loader), SCENARIO(follows_runpath), SCENARIO(binds_deeply),
     SCENARIO(opens_a_namespace), SCENARIO(uses_inner_names), SCENARIO(exits_among_threads),
     SCENARIO(switches_fibers), SCENARIO(dies_at_call), SCENARIO(fails_at_call), SCENARIO(scribbles),
     SCENARIO(needs_the_tracer), SCENARIO(runs_as))
