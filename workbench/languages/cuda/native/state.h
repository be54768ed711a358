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

void give_way();
void renew_memory();  // For the next block.
void forget_writes();

#pragma GCC visibility pop
