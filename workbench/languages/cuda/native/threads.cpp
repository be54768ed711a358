// Runs a grid block by block, with a fiber for each thread. A warp runs as far as it can before the next one starts,
// and so does each of its lanes, which is the order in which a missing barrier does the most harm.
#include <sys/mman.h>
#include <ucontext.h>

#include "state.h"

Launch launch;

namespace {

constexpr u64 STACK_BYTES = 256 * 1024 + 320;  // The odd size spreads the stacks' tops over the cache's sets.
constexpr u32 MAX_ROUNDS = 256;                // Then a warp that keeps giving way lets the others run.

using Context = void* [5];

struct Fiber {
    Thread thread;
    Context start, paused;
    void** resume;
    u32 mask, site, met;
    bool aligned;
    u64 offered;
};

// Each field but the last is a set of lanes.
struct Warp {
    u32 alive, ready, meeting, at_barrier;
    u64 values[32];
};

struct NamedBarrier {
    u32 arrived, waiting_warps;
    u64 known[32];
};

Fiber fibers[1024];
NamedBarrier named[16];
Warp warps[32];
Context host;
void (*kernel)(Thread&);
u32 fiber_count, warp_count, warp_now, round_lanes, rounds;
u64 block_now;
Tally counting, counted;

inline Fiber& self() { return *(Fiber*)current; }
inline u32 own_bit() { return 1u << current->number % 32; }

// Unlike swapcontext, these make no system call.
[[noreturn, gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[noreturn]] void fail_between(FaultKind kind, Fiber& one, Fiber& other) {
    launch.fault.other_site = other.site, launch.fault.other_thread = other.thread.number;
    current = &one.thread;
    fail(kind, one.site);
}

// Returns whether any lanes go on.
bool release_meetings(Warp& warp, Fiber* lanes) {
    u32 waited = warp.meeting;
    for (u32 left = warp.meeting; left;) {
        Fiber& first = lanes[__builtin_ctz(left)];
        u32 group = 0;
        for (u32 rest = left; rest; rest &= rest - 1) {
            Fiber& lane = lanes[__builtin_ctz(rest)];
            if (lane.mask == first.mask && (first.mask || lane.site == first.site)) group |= rest & -rest;
        }
        left &= ~group;
        if (first.mask & warp.alive & ~group) continue;
        warp.meeting &= ~group, warp.ready |= group, now += TICK;
        for (u32 rest = group; rest; rest &= rest - 1) {
            Fiber& lane = lanes[__builtin_ctz(rest)];
            warp.values[__builtin_ctz(rest)] = lane.offered;
            lane.met = group, lane.thread.warp_floor = now;
        }
    }
    return warp.meeting != waited;
}

// No thread can run. Returns whether any is left.
bool release_barrier() {
    for (NamedBarrier& each : named)
        if (each.waiting_warps) {
            u32 number = __builtin_ctz(each.waiting_warps);
            Fiber& stuck = fibers[32 * number + __builtin_ctz(warps[number].alive)];
            fail_between(barrier_count, stuck, stuck);
        }
    Fiber* first = nullptr;
    for (u32 number = 0; number < warp_count; number++) {
        Warp& warp = warps[number];
        Fiber* lanes = fibers + 32 * number;
        if (warp.meeting) {
            Fiber& stuck = lanes[__builtin_ctz(warp.meeting)];
            u32 absent = stuck.mask & warp.alive;
            while (!(warp.at_barrier & absent & -absent) && lanes[__builtin_ctz(absent)].mask == stuck.mask)
                absent &= absent - 1;
            fail_between(deadlock, stuck, lanes[__builtin_ctz(absent)]);
        }
        for (u32 rest = warp.at_barrier; rest; rest &= rest - 1) {
            Fiber& lane = lanes[__builtin_ctz(rest)];
            if (!first) first = &lane;
            if (lane.aligned && lane.site != first->site) fail_between(divergent_barrier, lane, *first);
        }
        warp.ready = warp.at_barrier, warp.at_barrier = 0;
    }
    block_floor = now += TICK;
    counted = counting, counting = {};
    return first;
}

// Finds the next lanes to run. Returns whether there are any.
bool start_round() {
    Warp& warp = warps[warp_now];
    bool met = warp.meeting && release_meetings(warp, fibers + 32 * warp_now);
    if (warp.ready && (met || ++rounds < MAX_ROUNDS)) return (round_lanes = warp.ready);
    rounds = 0;
    do {
        for (u32 step = 0; step < warp_count; step++) {
            warp_now = (warp_now + (launch.reverse ? warp_count - 1 : 1)) % warp_count;
            if (warps[warp_now].ready) return (round_lanes = warps[warp_now].ready);
        }
        warp_now = launch.reverse ? 0 : warp_count - 1;
    } while (release_barrier());
    return false;
}

inline void** next_context() {
    if (!round_lanes && !start_round()) return host;
    u32 lane = launch.reverse ? 31 - __builtin_clz(round_lanes) : __builtin_ctz(round_lanes);
    round_lanes &= ~(1u << lane);
    current = &fibers[32 * warp_now + lane].thread;
    return self().resume;
}

void fiber_main() {
    if (!__builtin_setjmp(self().start)) jump(host);
    kernel(*current);
    leave();
}

[[gnu::noinline]] void create(Fiber& fiber, char* stack) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    current = &fiber.thread;
    if (!__builtin_setjmp(host)) setcontext(&context);
}

void spread(u64 number, const u64* sizes, u32* index) {
    index[0] = number % sizes[0], index[1] = number / sizes[0] % sizes[1], index[2] = number / sizes[0] / sizes[1];
}

[[gnu::noinline]] void run_block() {
    u32 index[3];
    spread(block_now, launch.grid, index);
    for (Fiber* fiber = fibers; fiber < fibers + thread_count; fiber++) {
        __builtin_memcpy(fiber->thread.ctaid, index, sizeof index);
        fiber->thread.steps_left = launch.steps, fiber->thread.polled_address = 0;
        fiber->resume = fiber->start;
    }
    for (u32 number = 0; number < warp_count; number++) {
        Warp& warp = warps[number];
        warp.alive = warp.ready = thread_count - 32 * number >= 32 ? ~0u : (1u << thread_count % 32) - 1;
        warp.meeting = warp.at_barrier = 0;
    }
    warp_now = launch.reverse ? warp_count - 1 : 0;
    round_lanes = rounds = 0, counting = {};
    for (NamedBarrier& each : named) each.arrived = each.waiting_warps = 0;
    renew_memory();
    if (!__builtin_setjmp(host)) jump(next_context());
}

}  // namespace

[[gnu::noinline]] void give_way() {
    self().resume = self().paused;
    if (!__builtin_setjmp(self().paused)) jump(next_context());
}

void leave() {
    warps[warp_now].alive &= ~own_bit(), warps[warp_now].ready &= ~own_bit();
    jump(next_context());
}

void fail(FaultKind kind, u32 site) {
    Fault& fault = launch.fault;
    fault.kind = kind, fault.site = site, fault.thread = current->number, fault.block = block_now;
    jump(host);
}

Tally barrier(bool vote, bool aligned, u32 site) {
    self().site = site, self().aligned = aligned;
    ++(vote ? counting.yes : counting.no);
    warps[warp_now].at_barrier |= own_bit(), warps[warp_now].ready &= ~own_bit();
    give_way();
    return counted;
}

Meeting meet(u32 mask, u64 value, u32 site) {
    if (mask && !(mask & own_bit())) fail(not_in_mask, site);
    self().mask = mask, self().offered = value, self().site = site;
    warps[warp_now].meeting |= own_bit(), warps[warp_now].ready &= ~own_bit();
    give_way();
    return {self().met, warps[warp_now].values};
}

const void* gather(const void* offer, u32 site) {
    Meeting met = meet(~0u, u64(offer), site);
    if (~met.lanes) fail_between(part_of_warp, self(), self());
    if (current->number % 32 != (launch.reverse ? 31 : 0)) return nullptr;
    for (Fiber* lane = fibers + 32 * warp_now; lane < fibers + 32 * warp_now + 32; lane++)
        if (lane->site != site) fail_between(part_of_warp, self(), *lane);
    return met.values;
}

Thread* lane_of_warp(u32 lane) { return &fibers[32 * warp_now + lane].thread; }

void order_within_warp() {
    now += TICK;
    for (u32 lane = 0; lane < 32; lane++) lane_of_warp(lane)->warp_floor = now;
}

void named_barrier(u32 number, u32 threads, bool waits, u32 site) {
    u32 lanes = meet(~0u, 0, site).lanes, own_warp = warp_now;
    NamedBarrier& barrier = named[number % 16];
    if (own_bit() == (launch.reverse ? 1u << 31 - __builtin_clz(lanes) : lanes & -lanes)) {
        known[own_warp][own_warp] = now += TICK;
        for (u32 other = 0; other < warp_count; other++)
            if (!barrier.arrived || barrier.known[other] < known[own_warp][other]) barrier.known[other] = known[own_warp][other];
        barrier.waiting_warps |= u32(waits) << own_warp;
        if ((barrier.arrived += 32) == threads) {
            for (; barrier.waiting_warps; barrier.waiting_warps &= barrier.waiting_warps - 1) {
                u32 released = __builtin_ctz(barrier.waiting_warps);
                __builtin_memcpy(known[released], barrier.known, sizeof barrier.known);
                warps[released].ready = warps[released].alive;
            }
            barrier.arrived = 0;
        }
    }
    if (barrier.waiting_warps >> own_warp & 1) warps[own_warp].ready &= ~own_bit(), give_way();
}

// Returns false if there is no memory for the stacks.
extern "C" bool run(Launch* request, void (*function)(Thread&)) {
    static void* stacks =
        mmap(nullptr, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) return false;
    launch = *request, kernel = function, now = 0;
    __builtin_memset(known, 0, sizeof known);
    thread_count = launch.block[0] * launch.block[1] * launch.block[2], warp_count = (thread_count + 31) / 32;
    for (; fiber_count < thread_count; fiber_count++)
        create(fibers[fiber_count], (char*)stacks + fiber_count * STACK_BYTES);
    for (u32 number = 0; number < thread_count; number++) {
        Thread& thread = fibers[number].thread = {number};
        thread.visits = launch.visits + number * launch.basic_blocks;
        spread(number, launch.block, thread.tid);
    }
    for (u64 done = 0; done < launch.blocks && !launch.fault.kind; done++) {
        block_now = launch.first_block + (launch.reverse ? launch.blocks - 1 - done : done);
        run_block();
    }
    forget_writes();
    *request = launch;
    return true;
}
