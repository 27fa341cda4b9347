/* Programs that try to hang the tracer or exhaust its memory. */
#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

void *looping_rule(void);
void *circular_stack(void);

/* The unwind rule for this function's return address is a DWARF expression that loops forever. */
__asm__(".text\n"
        ".type looping_rule, @function\n"
        "looping_rule: .cfi_startproc\n"
        "    .cfi_escape 0x16, 16, 3, 0x2f, 0xfd, 0xff\n"
        "    push %rax; .cfi_adjust_cfa_offset 8\n"
        "    mov $123, %edi; call malloc@PLT\n"
        "    pop %rcx; ret\n"
        "    .cfi_endproc\n"
        ".size looping_rule, . - looping_rule\n");

/* This function is marked as a signal frame, and the saved context points back to the same
 * frame. */
__asm__(".text\n"
        ".type circular_stack, @function\n"
        "circular_stack: .cfi_startproc; .cfi_signal_frame\n"
        "    sub $264, %rsp\n"
        "    lea 1f(%rip), %rax; mov %rax, 168(%rsp); mov %rsp, 160(%rsp)\n"
        "    mov $123, %edi; call malloc@PLT\n"
        "1:  add $264, %rsp; ret\n"
        "    .cfi_endproc\n"
        ".size circular_stack, . - circular_stack\n");

FRAME static void leaf(void) {
    keep(malloc(123));
}

static void endless_stacks(long unused) {
    keep(looping_rule());
    keep(circular_stack());
    leaf();
    keep(NULL);
}

static void *map_code(int file) {
    void *code = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    CHECK(code != MAP_FAILED);
    return code;
}

/* Maps one file over and over. */
static void mapping_storm(long rounds) {
    int self = open("/proc/self/exe", O_RDONLY);
    rendezvous();
    for (long round = 0; round < rounds; round++) CHECK(munmap(map_code(self), 4096) == 0);
    leaf();
    keep(NULL);
}

/* Keeps the given number of different binaries mapped. */
static void many_binaries(long count) {
    int self = open("/proc/self/exe", O_RDONLY);
    for (long at = 0; at < count; at++) {
        int copy = memfd_create("copy", 0);
        CHECK(sendfile(copy, self, &(off_t){0}, 4096) == 4096);
        map_code(copy);
        close(copy);
    }
    leaf();
    keep(NULL);
}

/* Makes one binary look like a new file each time it is mapped. */
static void touched_binary(long count) {
    int copy = memfd_create("copy", 0);
    CHECK(sendfile(copy, open("/proc/self/exe", O_RDONLY), NULL, 1024) == 1024);
    for (long at = 0; at < count; at++) {
        /* With this ELF header the file has no program headers, and so no build id. */
        CHECK(pwrite(copy, "\0", 2, 0x38) == 2 && ftruncate(copy, 1025 + at) == 0);
        CHECK(munmap(map_code(copy), 4096) == 0);
    }
    leaf();
    keep(NULL);
}

static void jumpy_allocator(long unused) {
    CHECK(dlopen("libmany_jumps.so", RTLD_NOW | RTLD_LOCAL));
    leaf();
    keep(NULL);
}

MAIN(SCENARIO(endless_stacks), SCENARIO(mapping_storm), SCENARIO(many_binaries),
     SCENARIO(touched_binary), SCENARIO(jumpy_allocator))
