#pragma once

#include "pg/memory.hpp"

extern "C" {
#include "storage/condition_variable.h"
#include "storage/spin.h"
}

namespace trickle::pg {

struct SharedArea {
    const char *name;
    Size (*size)();
    /// New memory is zeroed.
    void (*attach)(void *memory, bool is_new);
};

/// Call only while the library is being preloaded.
void request_shared_area(SharedArea area);

/// For a lock in such an area, when that is new.
int new_tranche(const char *name);

/// Runs `work`, which must be short and must not raise, under the spinlock.
template <class Work>
auto with_spinlock(slock_t &mutex, Work work) {
    SpinLockAcquire(&mutex);
    if constexpr (std::is_void_v<decltype(work())>) {
        work();
        SpinLockRelease(&mutex);
    } else {
        auto result = work();
        SpinLockRelease(&mutex);
        return result;
    }
}

} // namespace trickle::pg
