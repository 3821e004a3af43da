#include "control/shared.hpp"

namespace trickle::control {

void install() {
    if (!process_shared_preload_libraries_in_progress)
        return;
    pg::request_shared_area({"trickle http", [] { return sizeof(HttpShared); },
                             [](void *memory, bool is_new) {
                                 http_shared = static_cast<HttpShared *>(memory);
                                 if (is_new)
                                     SpinLockInit(&http_shared->mutex);
                             }});
    worker::add_kind(listening);
    worker::add_kind(answering);
}

void enlist_database() {
    if (http_shared)
        with_mutex([] {
            auto &all = http_shared->databases;
            Oid *own = std::find(all.begin(), all.end() - 1, MyDatabaseId);
            std::rotate(all.begin(), own, own + 1);
            all[0] = MyDatabaseId;
        });
}

} // namespace trickle::control
