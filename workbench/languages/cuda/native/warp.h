// What a lane makes of the values that its warp brought to a meeting.
#pragma once
#include "runtime.h"

enum class Shuffle { up, down, bfly, idx };
struct Shuffled { u32 value; bool in_range; };

// `control` holds the last lane of a segment in its low bits, and from bit 8 the mask that picks the segment.
inline Shuffled shuffle(const Thread& me, Meeting met, Shuffle mode, u32 operand, u32 control, u32 site) {
    int lane = me.number % 32, by = operand % 32, segment = control >> 8 & 31;
    int edge = (lane & segment) | (control & 31 & ~segment);
    int from = mode == Shuffle::up     ? lane - by
               : mode == Shuffle::down ? lane + by
               : mode == Shuffle::bfly ? lane ^ by
                                       : (lane & segment) | (by & ~segment);
    bool in_range = mode == Shuffle::up ? from >= edge : from <= edge;
    if (!in_range) from = lane;
    if (met.lanes >> from & 1) return {u32(met.values[from]), in_range};
    launch.undefined[site] = true;
    return {u32(launch.poison * 0x01010101), in_range};
}

inline u32 holding(Meeting met, u64 value) {
    u32 lanes = 0;
    for (u32 lane = 0; lane < 32; lane++) lanes |= u32(met.values[lane] == value) << lane;
    return lanes & met.lanes;
}

template <class Combine> u32 fold(Meeting met, Combine combine) {
    u32 total = met.values[__builtin_ctz(met.lanes)];
    for (u32 rest = met.lanes; rest &= rest - 1;) total = combine(total, met.values[__builtin_ctz(rest)]);
    return total;
}
