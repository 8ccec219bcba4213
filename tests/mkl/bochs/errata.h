/* Bochs 3.0 computes the upper half of VCVTNE2PS2BF16 from past the end of its operand. So the
 * assembler puts two VCVTNEPS2BF16 in its place, which by Intel's manual give the same halves. */
__asm__(".macro vcvtne2ps2bf16 low, high, to\n"
        "lea -320(%rsp), %rsp\n"
        "vmovups \\low, (%rsp); vmovups \\high, 64(%rsp); vmovups %zmm0, 128(%rsp)\n"
        "vmovups (%rsp), %zmm0; vcvtneps2bf16 %zmm0, %ymm0; vmovups %ymm0, (%rsp)\n"
        "vmovups 64(%rsp), %zmm0; vcvtneps2bf16 %zmm0, %ymm0; vmovups %ymm0, 32(%rsp)\n"
        "vmovups 128(%rsp), %zmm0; vmovups (%rsp), \\to\n"
        "lea 320(%rsp), %rsp\n"
        ".endm");
