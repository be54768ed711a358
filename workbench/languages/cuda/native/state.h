// What threads.cpp and memory.cpp share.
#pragma once
#include "runtime.h"

#pragma GCC visibility push(hidden)

// A stamp says when, where and by whom something was written: the clock, then 20 bits of site and 10 of thread.
constexpr u64 TICK = 1ull << 30;
inline u64 now;            // It ticks whenever threads meet.
inline u64 block_floor;    // Earlier writes are ordered before all threads of the block.
inline u64 block_started;  // Earlier writes are those of other blocks.
inline u32 thread_count;
inline Thread* current;

// Writes by the second warp before this time are ordered before the first, through barriers for part of a block.
inline u64 known[32][32];

void give_way();
// Waits for the whole warp. One lane, which goes on first, gets what each lane offered. The others get null.
const void* gather(const void* offer, u32 site);
Thread* lane_of_warp(u32 lane);
void order_within_warp();  // What the warp has written so far is ordered before all its lanes.
void renew_memory();  // For the next block.
void forget_writes();

#pragma GCC visibility pop
