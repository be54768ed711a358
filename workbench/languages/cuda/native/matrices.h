// What a translated kernel sees of the tensor cores.
#pragma once
#include "runtime.h"

enum class Element { s4, u4, s8, u8, e4m3, e5m2, f16, bf16, tf32, s32, f32, f64 };

// A matrix that is spread over a warp's registers. The second operand of a product is described as its transpose.
struct Fragment {
    u32 rows, columns;
    u32 run;  // How many neighbours in a row one lane holds.
    Element element;
};

struct Product {
    Fragment d, a, b, c;
    bool saturates;
};

void multiply(const Product& product, void* d, const void* a, const void* b, const void* c, u32 site);
// ldmatrix and stmatrix.
void move_matrices(u64 address, u32* registers, u32 count, bool transposed, bool writes, u32 site);
// movmatrix.
void transpose(u32* value, u32 site);
// wmma's loads and stores. `stride` counts elements, and `bytes` is the size of `registers`.
void move_fragment(Fragment shape, u64 address, u32 stride, bool by_rows, void* registers, u32 bytes, bool writes, u32 site);
