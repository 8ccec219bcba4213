/* A fused image kernel (image.c), as a convolution calls it for its prologue or its epilogue.
 * Pixels are counted through all samples. */
#pragma once
#include "vector.h"

typedef struct {
    /* Clears the sums of `parts` parts, each of which is for one thread at a time. */
    void (*begin)(const void *args, i64 parts);
    /* The pixels [first, end) of one block of channels. For an epilogue, `raw` holds them in a row. */
    void (*run)(const void *args, i64 part, i64 block, i64 first, i64 end, vf *raw);
    /* Merges the parts' sums, and stores the results. */
    void (*finish)(const void *args, i64 parts);
} image_kernel;
