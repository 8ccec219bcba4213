/* The GEMM of microkernel.h in bfloat16. A direct convolution links it instead of microkernel.c. */
#include "bf16.h"

void multiply(const gemm *p) {
    round_and_multiply(
        (operand){p->a, p->rows, p->depth, p->a_row_stride, p->a_depth_stride},
        (operand){(const float *)p->b, p->vectors * LANES, p->depth, 1, p->vectors * LANES},
        (bf16_gemm){.c = (float *)p->c, .addend = p->accumulate ? (float *)p->c : 0, .urgent = p->next_b, .later = p->later,
                          .c_row_stride = p->c_row_stride * LANES, .vector_stride = p->c_vector_stride * LANES},
        p->of_a);
}
