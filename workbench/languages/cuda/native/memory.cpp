// Checks every access: its bounds, its alignment, and whether it races with an earlier write.
// Reads leave no stamp. A read that races with a later write is a later read when the order of threads is reversed.
#include <stdlib.h>
#include <string.h>

#include "state.h"

namespace {

constexpr u64 MAX_IDLE_POLLS = 1 << 24;
u64 idle_polls;
bool polls_global;

constexpr u64 IN_FLIGHT = 1ull << 63;  // In a stamp, it marks a copy that its thread has not waited for.

struct Copy {
    Region* region;
    u64 offset, stamp;
    u32 bytes, group;
};

// A thread's copies in flight, oldest first.
struct Copies {
    Copy* list;
    u32 count, room, groups;
} copies[1024];
u64 copies_in_flight;

// The inverse of `origin` in emulator.py.
inline u64 window_of(u64 address) { return address >> 32 ? (address >> 40) - (1 << 16) : address >> 22; }

[[noreturn, gnu::cold]] void fail_at(FaultKind kind, u32 site, const Region* region, u64 offset) {
    launch.fault.region = region - launch.regions;
    launch.fault.offset = offset;
    fail(kind, site);
}

[[gnu::cold]] u64 from_host(u64 address, u32 site) {
    for (Region* region = launch.regions; region < launch.regions + launch.region_count; region++)
        if (region->host_address && address - region->host_address < region->size)
            return address - region->host_address + region->origin;
    fail_at(out_of_bounds, site, launch.regions, address);
}

[[gnu::noinline]] void record(u64 address, u32 site) {
    u64 hit = launch.hits[site * thread_count + current->number]++;
    if (hit < launch.trace_depth)
        launch.trace[(site * launch.trace_depth + hit) * thread_count + current->number] = address;
}

struct Place {
    Region* region;
    u64 offset;
    char* data;
};

[[gnu::always_inline]] inline Place locate(u64 address, u32 bytes, u32 alignment, u32 site, bool traced = true) {
    if (window_of(address) >= launch.region_count) address = from_host(address, site);
    Region* region = launch.regions + window_of(address);
    u64 offset = address - region->origin;
    if (offset >= region->size || offset + bytes > region->size) fail_at(out_of_bounds, site, region, offset);
    if (offset & (alignment - 1)) fail_at(misaligned, site, region, offset);
    if (launch.trace_depth && traced) record(address, site);
    u64 copy = region->space == Space::local ? current->number : 0;
    return {region, offset, region->data + copy * region->size + offset};
}

inline bool in_flight_at(const Region* region, u64 offset) {
    return region->stamps && region->stamps[offset >> launch.grain_bits] & IN_FLIGHT;
}

inline bool may_race(const Region* region) {
    return region->latest_stamp >= block_floor || (region->latest_stamp && (region->space == Space::global || copies_in_flight));
}

// `written` is what a store is about to put there. Threads that all write the same value do no harm.
// Returns whether there is a race. One that is not `tolerated` is a fault.
[[gnu::noinline]] bool check_order(Region* region, u64 offset, u32 bytes, u32 site, const void* written,
                                   bool tolerated = false) {
    for (u64 grain = offset >> launch.grain_bits; grain <= (offset + bytes - 1) >> launch.grain_bits; grain++) {
        u64 stamp = region->stamps[grain], writer = stamp % 1024;
        bool own_warp = writer / 32 == current->number / 32;
        bool ordered = (writer == current->number && stamp < IN_FLIGHT) || (own_warp && stamp < current->warp_floor) ||
                       stamp < known[current->number / 32][writer / 32];
        bool of_blocks = launch.blocks_apart && region->space == Space::global && stamp && stamp < block_started;
        if (!of_blocks && (stamp < block_floor || ordered)) continue;
        if (written && !memcmp(region->data + offset, written, bytes)) return false;
        if (tolerated) return true;
        launch.fault.other_site = stamp % TICK / 1024;
        launch.fault.other_thread = writer;
        fail_at(of_blocks ? race_of_blocks : stamp & IN_FLIGHT ? in_flight : race, site, region, offset);
    }
    return false;
}

[[gnu::always_inline]] inline const char* read(Place place, u32 bytes, u32 site) {
    auto [region, offset, data] = place;
    region->was_read = true;
    if (may_race(region) && check_order(region, offset, bytes, site, nullptr, launch.racy_byte >= 0)) {
        alignas(32) static char garbage[32];
        if (launch.racy_byte < 256) return (const char*)memset(garbage, launch.racy_byte, sizeof garbage);
    }
    // Not a fault: a kernel may compute on the unwritten part of a tile and never store the result.
    if (region->space == Space::shared && u8(data[0]) == launch.poison && u8(data[bytes - 1]) == launch.poison)
        launch.undefined[site] |= !region->stamps || region->stamps[offset >> launch.grain_bits] < block_started;
    return data;
}

[[gnu::always_inline]] inline void write(Place place, u32 bytes, u32 site, const void* written, u64 flag) {
    auto [region, offset, data] = place;
    if (may_race(region)) check_order(region, offset, bytes, site, written);
    memcpy(data, written, bytes);
    // A trace is taken at the timed shapes, where the stamps of a tensor would not fit in memory.
    if (region->space == Space::local || (region->space == Space::global && launch.trace_depth)) return;
    if (!region->stamps) region->stamps = (u64*)calloc((region->size >> launch.grain_bits) + 1, sizeof(u64));
    region->latest_stamp = now + site * 1024 + current->number;
    for (u64 grain = offset >> launch.grain_bits; grain < (offset + bytes) >> launch.grain_bits; grain++)
        region->stamps[grain] = region->latest_stamp | flag;
}

// The first `count` of a thread's copies become writes that it makes now.
void land(Copies& own, u32 count) {
    for (Copy* copy = own.list; copy < own.list + count; copy++) {
        Region* region = copy->region;
        region->latest_stamp = now + copy->stamp % TICK;
        for (u64 grain = copy->offset >> launch.grain_bits; grain < (copy->offset + copy->bytes) >> launch.grain_bits; grain++)
            if (region->stamps[grain] == copy->stamp) region->stamps[grain] = region->latest_stamp;
    }
    own.count -= count, copies_in_flight -= count;
    memmove(own.list, own.list + count, own.count * sizeof(Copy));
}

void land_all() {
    for (u32 number = 0; copies_in_flight; number++) land(copies[number], copies[number].count);
}

}  // namespace

const char* load(u64 address, u32 bytes, u32 site) { return read(locate(address, bytes, bytes, site), bytes, site); }

void store(u64 address, u32 bytes, u32 site, const void* written) {
    write(locate(address, bytes, bytes, site), bytes, site, written, 0);
}

// The data moves at once, which is when it can do the most harm, but no thread may use it until the copy is waited for.
void copy_async(u64 to, u64 from, u32 bytes, u32 source_bytes, u32 site) {
    char data[16] = {};
    if (source_bytes > bytes) fail(copy_size, site);
    if (source_bytes) memcpy(data, read(locate(from, source_bytes, bytes, site), source_bytes, site), source_bytes);
    Place place = locate(to, bytes, bytes, site, false);
    if (place.region->space != Space::shared) fail_at(out_of_bounds, site, launch.regions, to);
    write(place, bytes, site, data, IN_FLIGHT);
    Copies& own = copies[current->number];
    if (own.count == own.room) own.list = (Copy*)realloc(own.list, (own.room += own.room + 16) * sizeof(Copy));
    own.list[own.count++] = {place.region, place.offset, place.region->latest_stamp | IN_FLIGHT, bytes, own.groups};
    copies_in_flight++;
}

void commit_copies() { copies[current->number].groups++; }

void wait_for_copies(u32 groups_left) {
    Copies& own = copies[current->number];
    u32 count = 0;
    while (count < own.count && own.groups - own.list[count].group > groups_left) count++;
    land(own, count);
}

char* strong_access(u64 address, u32 bytes, u32 site, Access access) {
    auto [region, offset, data] = locate(address, bytes, bytes, site);
    region->was_read |= access != stores;
    u64 value = 0;
    memcpy(&value, data, bytes < 8 ? bytes : 8);
    bool idle = current->polled_address == address && current->polled_value == value;
    current->polled_address = address, current->polled_value = value;
    polls_global |= idle && region->space == Space::global;
    if (idle && ++idle_polls > MAX_IDLE_POLLS) {
        bool has_neighbours = launch.grid[0] * launch.grid[1] * launch.grid[2] > 1;
        fail_at(polls_global && has_neighbours ? wait_for_block : endless_wait, site, region, offset);
    }
    // This keeps the lanes of a warp in step, and lets the thread that is waited for run.
    if (idle || access != updates) give_way();
    if ((access == updates || in_flight_at(region, offset)) && may_race(region)) check_order(region, offset, bytes, site, nullptr);
    return data;
}

bool is_in(u64 address, Space space) {
    u64 window = window_of(address);
    return (window < launch.region_count ? launch.regions[window].space : Space::global) == space;
}

void renew_memory() {
    land_all();
    block_started = block_floor = now += TICK;
    idle_polls = 0, polls_global = false;
    for (Region* region = launch.regions; region < launch.regions + launch.region_count; region++) {
        if (region->space == Space::shared) memset(region->data, launch.poison, region->size);
        if (region->space == Space::local) memset(region->data, launch.poison, region->size * thread_count);
    }
}

void forget_writes() {
    land_all();
    for (Region* region = launch.regions; region < launch.regions + launch.region_count; region++) {
        free(region->stamps);
        region->stamps = nullptr, region->latest_stamp = 0;
    }
}
