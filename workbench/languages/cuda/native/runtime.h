// What a translated kernel sees of the emulator. structs.py mirrors Region, Fault and Launch.
#pragma once

using pred = bool;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;
using f80 = long double;

enum class Space : u64 { global, shared, local, constant };
enum Access { loads, stores, updates };
enum FaultKind : u64 {
    none, out_of_bounds, misaligned, race, race_of_blocks, divergent_barrier, deadlock, not_in_mask, trapped,
    endless_wait, wait_for_block, in_flight, part_of_warp, barrier_count, copy_size
};

// A tensor or a variable. The kernel's pointers are not the host's: each region lies alone in a wide window.
struct Region {
    u64 origin, size;
    char* data;
    u64 host_address;  // By which a table of addresses, made in Python, refers to it.
    Space space;
    u64 was_read;
    u64* stamps;  // Of the latest write to each grain.
    u64 latest_stamp;
};

struct Fault {
    FaultKind kind;
    u64 site, thread, block, other_site, other_thread, region;
    s64 offset;
};

struct Launch {
    u64 grid[3], block[3];
    u64 first_block, blocks, reverse;
    char** arguments;
    Region* regions;
    u64 region_count;
    u64 poison;
    u64 grain_bits;    // No store is narrower than this power of two.
    u64 blocks_apart;  // Whether it is a race for one block to use what another wrote.
    u64 steps;         // After this many instructions, a thread is cut short.
    u64 basic_blocks;
    u32* visits;    // [thread][basic block]
    u8* undefined;  // [site], whether it gave a value that nothing had written.
    u64 trace_depth;
    u32* hits;   // [site][thread]
    u64* trace;  // [site][trace_depth][thread], the first addresses.
    u64 was_cut;
    s64 racy_byte;  // What a racing read gives: this byte, memory's own for 256, or a fault if it is negative.
    Fault fault;
};

struct Thread {
    u32 number, tid[3], ctaid[3];
    s64 steps_left;
    u32* visits;
    u64 warp_floor;  // Earlier writes by its own warp are ordered before it.
    u64 polled_address, polled_value;
};

struct Tally { u32 yes, no; };
struct Meeting { u32 lanes; const u64* values; };

extern Launch launch;

[[noreturn]] void fail(FaultKind kind, u32 site);
[[noreturn]] void leave();
Tally barrier(bool vote, bool aligned, u32 site);
// One of the 16 barriers, which `threads` threads complete. A warp that only arrives goes on at once.
void named_barrier(u32 number, u32 threads, bool waits, u32 site);
// Waits for the lanes of `mask` that have not left. A mask of 0 stands for those that come to this site.
Meeting meet(u32 mask, u64 value, u32 site);

const char* load(u64 address, u32 bytes, u32 site);
void store(u64 address, u32 bytes, u32 site, const void* data);
// A volatile or atomic access, through which threads may talk without a barrier.
char* strong_access(u64 address, u32 bytes, u32 site, Access access);
// cp.async. It reads `source_bytes`, and fills the rest with zeros.
void copy_async(u64 to, u64 from, u32 bytes, u32 source_bytes, u32 site);
template <class Size> u32 source_bytes(u32, Size size) { return size; }
inline u32 source_bytes(u32 bytes, pred ignores_source) { return ignores_source ? 0 : bytes; }
void commit_copies();
void wait_for_copies(u32 groups_left);
bool is_in(u64 address, Space space);

[[gnu::always_inline]] inline void visit(Thread& me, u32 basic_block, u32 instructions) {
    me.visits[basic_block]++;
    if ((me.steps_left -= instructions) < 0) launch.was_cut = true, leave();
}
