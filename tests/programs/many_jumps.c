/* An allocator that is never called, and whose every instruction could jump to any other. */
__asm__(".text\n"
        ".globl malloc, free\n"
        ".type malloc, @function\n"
        "malloc: .cfi_startproc\n"
        "    .rept 30000; jmp *%rax; .endr\n"
        "    .cfi_endproc\n"
        ".size malloc, . - malloc\n"
        ".type free, @function\n"
        "free: ret\n"
        ".size free, . - free\n");
