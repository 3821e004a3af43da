#include "pg/session/shared_memory.hpp"

extern "C" {
#include "storage/shmem.h"
}

namespace trickle::pg {

namespace {

shmem_request_hook_type next_request_hook = nullptr;
shmem_startup_hook_type next_startup_hook = nullptr;
Vector<SharedArea> areas;

void request() {
    if (next_request_hook)
        next_request_hook();
    for (const SharedArea &area : areas)
        RequestAddinShmemSpace(area.size());
}

void start_up() {
    if (next_startup_hook)
        next_startup_hook();
    LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
    for (const SharedArea &area : areas) {
        bool exists;
        void *memory = ShmemInitStruct(area.name, area.size(), &exists);
        if (!exists)
            memset(memory, 0, area.size());
        area.attach(memory, !exists);
    }
    LWLockRelease(AddinShmemInitLock);
}

} // namespace

int new_tranche(const char *name) {
    int tranche = LWLockNewTrancheId();
    LWLockRegisterTranche(tranche, name);
    return tranche;
}

void request_shared_area(SharedArea area) {
    if (areas.empty()) {
        next_request_hook = std::exchange(shmem_request_hook, request);
        next_startup_hook = std::exchange(shmem_startup_hook, start_up);
    }
    in_context(TopMemoryContext, [&] { areas.push_back(area); });
}

} // namespace trickle::pg
