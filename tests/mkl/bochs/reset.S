/* A ROM that enters 64-bit mode, turns on AVX-512 and AMX, makes a list of calls, and then stops in
 * the debugger. The list holds pairs of a function and its argument, and ends with 0. */
.code16
start:
    lgdtl %cs:gdt_pointer - start
    movl $0x40620, %eax /* PAE, OSFXSR, OSXMMEXCPT, OSXSAVE */
    movl %eax, %cr4
    movl $PAGE_TABLES, %eax
    movl %eax, %cr3
    movl $0xc0000080, %ecx /* EFER: long mode */
    movl $0x100, %eax
    xorl %edx, %edx
    wrmsr
    movl $0x80000033, %eax /* paging and protection */
    movl %eax, %cr0
    ljmpl $8, $0xf0000 + long_mode - start

.code64
long_mode:
    movl $STACK_TOP, %esp
    xorl %ecx, %ecx /* XCR0: x87, SSE, AVX, AVX-512 and the tiles */
    movl $0x600e7, %eax
    xsetbv
    pushq $0x9fc0 /* flush denormals, as replay.c does */
    ldmxcsr (%rsp)
    popq %rax
    movl $CALLS, %ebx
next:
    cmpq $0, (%rbx)
    je done
    movq 8(%rbx), %rdi
    call *(%rbx)
    addq $16, %rbx
    jmp next
done:
    movq $0, CALLS /* to show that all have returned */
    xchg %bx, %bx
    hlt

.align 8
gdt:
    .quad 0, 0x00209b0000000000
gdt_pointer:
    .word 15
    .long 0xf0000 + gdt - start

.code16
.org 0xfff0
    ljmp $0xf000, $0
.org 0x10000
