// The instructions that a whole warp runs on a matrix. Each lane brings its registers, and one lane does the work.
// The layouts are those under "Matrix Fragments for mma" in the PTX ISA.
#include <string.h>

#include "arithmetic.h"
#include "matrices.h"
#include "state.h"

namespace {

constexpr u32 MOST = 64;  // The longest side of a matrix.
using Matrix = f64[MOST][MOST];

constexpr u32 bits_of(Element element) {
    constexpr u32 BITS[] = {4, 4, 8, 8, 8, 8, 16, 16, 32, 32, 32, 64};
    return BITS[u32(element)];
}

// A fragment is cut into tiles of 8 rows, which are numbered down the columns. Four lanes share each row of a tile.
template <class Visit> INLINE void each_element(Fragment shape, Visit visit) {
    for (u32 left = 0, first = 0; left < shape.columns; left += 4 * shape.run)
        for (u32 top = 0; top < shape.rows; top += 8, first += shape.run)
            for (u32 lane = 0; lane < 32; lane++)
                for (u32 at = 0; at < shape.run; at++)
                    visit(lane, first + at, top + lane / 4, left + lane % 4 * shape.run + at);
}

INLINE u32 nibble(const void* data, u32 index) { return ((const u8*)data)[index / 2] >> index % 2 * 4 & 15; }

INLINE f64 decode(Element element, const void* data, u32 index) {
    switch (element) {
        case Element::s4: return s32(nibble(data, index) ^ 8) - 8;
        case Element::u4: return nibble(data, index);
        case Element::s8: return ((const s8*)data)[index];
        case Element::u8: return ((const u8*)data)[index];
        case Element::e4m3: return e4m3::decode(((const u8*)data)[index]);
        case Element::e5m2: return e5m2::decode(((const u8*)data)[index]);
        case Element::f16: return f16::decode(((const u16*)data)[index]);
        case Element::bf16: return bf16::decode(((const u16*)data)[index]);
        case Element::tf32: return as<f32>(((const u32*)data)[index] & ~0x1fffu);
        case Element::s32: return ((const s32*)data)[index];
        case Element::f32: return ((const f32*)data)[index];
        default: return ((const f64*)data)[index];
    }
}

INLINE void encode(Element element, void* data, u32 index, f64 value, bool saturates) {
    if (element == Element::f16) ((u16*)data)[index] = f16::encode(value, nearest, saturates);
    else if (element == Element::s32) ((s32*)data)[index] = saturates ? clamped<s32>(value) : s32(s64(value));
    else if (element == Element::f32) ((f32*)data)[index] = value;
    else ((f64*)data)[index] = value;
}

void copy_element(u32 bits, void* to, u32 to_index, const void* from, u32 from_index) {
    if (bits == 16) ((u16*)to)[to_index] = ((const u16*)from)[from_index];
    else if (bits > 4) memcpy((char*)to + to_index * bits / 8, (const char*)from + from_index * bits / 8, bits / 8);
    else ((u8*)to)[to_index / 2] = nibble(to, to_index ^ 1) << ~to_index % 2 * 4 | nibble(from, from_index) << to_index % 2 * 4;
}

// Moves 16 bytes between memory and `row`, as an access of the given lane.
void move_row(u32 lane, u64 address, void* row, bool writes, u32 site) {
    Thread* leader = current;
    current = lane_of_warp(lane);
    if (writes) store(address, 16, site, row);
    else memcpy(row, load(address, 16, site), 16);
    current = leader;
}

struct Offer {
    u64 address;
    u32* registers;
};

// Moves one matrix of 8 by 8 halves between `rows` and one register of each lane.
void deal(const Offer* const* lanes, u32 number, u16 (&rows)[8][8], bool transposed, bool to_rows) {
    each_element({8, 8, 2, Element::f16}, [&](u32 lane, u32 at, u32 row, u32 column) {
        u16 &held = ((u16*)(lanes[lane]->registers + number))[at], &cell = transposed ? rows[column][row] : rows[row][column];
        to_rows ? cell = held : held = cell;
    });
}

}  // namespace

void multiply(const Product& product, void* d, const void* a, const void* b, const void* c, u32 site) {
    if (launch.trace_depth) return;  // A trace is taken on zeros, to count.
    const void* own[] = {a, b, c, d};
    auto lanes = (void* const* const*)gather(own, site);
    if (!lanes) return;
    static Matrix left, right, total;
    each_element(product.a, [&](u32 lane, u32 at, u32 m, u32 k) { left[m][k] = decode(product.a.element, lanes[lane][0], at); });
    each_element(product.b, [&](u32 lane, u32 at, u32 n, u32 k) { right[k][n] = decode(product.b.element, lanes[lane][1], at); });
    each_element(product.c, [&](u32 lane, u32 at, u32 m, u32 n) { total[m][n] = decode(product.c.element, lanes[lane][2], at); });
    using Four = f64 __attribute__((vector_size(32), aligned(8)));
    for (u32 m = 0; m < product.a.rows; m++)
        for (u32 n = 0; n < product.b.rows; n += 4) {
            Four sum = {};
            for (u32 k = 0; k < product.a.columns; k++) sum += left[m][k] * *(Four*)&right[k][n];
            *(Four*)&total[m][n] += sum;
        }
    each_element(product.d, [&](u32 lane, u32 at, u32 m, u32 n) {
        encode(product.d.element, lanes[lane][3], at, total[m][n], product.saturates);
    });
}

void move_matrices(u64 address, u32* registers, u32 count, bool transposed, bool writes, u32 site) {
    Offer own{address, registers};
    auto lanes = (const Offer* const*)gather(&own, site);
    if (!lanes) return;
    for (u32 number = 0; number < count; number++) {
        u16 rows[8][8];
        if (writes) deal(lanes, number, rows, transposed, true);
        for (u32 row = 0; row < 8; row++) move_row(8 * number + row, lanes[8 * number + row]->address, rows[row], writes, site);
        if (!writes) deal(lanes, number, rows, transposed, false);
    }
    if (writes) order_within_warp();
}

void transpose(u32* value, u32 site) {
    Offer own{0, value};
    u16 rows[8][8];
    if (auto lanes = (const Offer* const*)gather(&own, site)) deal(lanes, 0, rows, false, true), deal(lanes, 0, rows, true, false);
}

void move_fragment(Fragment shape, u64 address, u32 stride, bool by_rows, void* registers, u32 bytes, bool writes, u32 site) {
    auto lanes = (char* const*)gather(registers, site);
    if (!lanes) return;
    u32 bits = bits_of(shape.element), lines = by_rows ? shape.rows : shape.columns;
    u32 line_bytes = (by_rows ? shape.columns : shape.rows) * bits / 8, own_bytes = lines * line_bytes / 32;
    alignas(16) char tile[32][32 * 4];
    auto move_lines = [&] {
        for (u32 byte = 0, lane = 0; byte < line_bytes; byte += 16)
            for (u32 line = 0; line < lines; line++, lane++)
                move_row(lane % 32, address + u64(line) * stride * bits / 8 + byte, tile[line] + byte, writes, site);
    };
    if (!writes) move_lines();
    each_element(shape, [&](u32 lane, u32 at, u32 row, u32 column) {
        u32 line = by_rows ? row : column, place = by_rows ? column : row;
        writes ? copy_element(bits, tile[line], place, lanes[lane], at) : copy_element(bits, lanes[lane], at, tile[line], place);
    });
    if (writes) return move_lines(), order_within_warp();
    for (u32 lane = 0; lane < 32; lane++)  // A fragment of halves has more registers than it needs, and repeats itself.
        for (u32 byte = own_bytes; byte < bytes; byte += own_bytes) memcpy(lanes[lane] + byte, lanes[lane], own_bytes);
}
