/* The product of product.h in bfloat16, which a direct convolution links in the place of product.c. */
#include "bf16.h"
#include "product.h"

void multiply(const product *p) {
    round_and_multiply(
        (operand){p->a, p->rows, p->depth, p->a_row_stride, p->a_depth_stride},
        (operand){(const float *)p->b, p->vectors * LANES, p->depth, 1, p->vectors * LANES},
        (rounded_product){.c = (float *)p->c, .addend = p->accumulate ? (float *)p->c : 0, .urgent = p->next_b, .later = p->later,
                          .c_row_stride = p->c_row_stride * LANES, .vector_stride = p->c_vector_stride * LANES});
}
