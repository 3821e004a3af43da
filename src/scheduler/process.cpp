#include "scheduler/process.hpp"

namespace trickle::scheduler {

namespace {

void leave(int, Datum argument) {
    auto *presence = reinterpret_cast<Presence *>(DatumGetPointer(argument));
    with_mutex([&] {
        if (presence->pid == MyProcPid)
            *presence = {};
    });
}

} // namespace

BackgroundWorkerHandle *start_process(const char *role, Assignment assignment) {
    BackgroundWorker process = pg::describe_process(role);
    process.bgw_notify_pid = MyProcPid;
    memcpy(process.bgw_extra, &assignment, sizeof assignment);
    BackgroundWorkerHandle *handle = nullptr;
    MemoryContext outer = MemoryContextSwitchTo(TopMemoryContext);
    RegisterDynamicBackgroundWorker(&process, &handle);
    MemoryContextSwitchTo(outer);
    return handle;
}

bool has_ended(BackgroundWorkerHandle *process) {
    pid_t pid;
    return GetBackgroundWorkerPid(process, &pid) == BGWH_STOPPED;
}

Assignment own_assignment() {
    Assignment assignment;
    memcpy(&assignment, MyBgworkerEntry->bgw_extra, sizeof assignment);
    return assignment;
}

void enter(Presence &presence) {
    before_shmem_exit(leave, PointerGetDatum(&presence));
    with_mutex([&] { presence = {MyProcPid, MyLatch}; });
}

} // namespace trickle::scheduler
