#include "feed/wal/shutdown.hpp"

#include "feed/capture/capture.hpp"
#include "feed/wal/slot.hpp"
#include "pg/session/process.hpp"

extern "C" {
#include "utils/pidfile.h"
}

namespace trickle::feed {

namespace {

pg::Vector<Source> wal_sources() {
    pg::Vector<Source> sources = all_sources();
    sources.keep_if([](const Source &source) { return source.method == Method::Wal && pg::exists(source.relation); });
    return sources;
}

} // namespace

/// The postmaster tells its workers nothing but to end.
bool is_server_stopping() {
    std::array<char, MAXPGPATH * 4> lines = {};
    FILE *file = AllocateFile("postmaster.pid", "r");
    if (file == nullptr)
        return false;
    std::string_view content(lines.data(), fread(lines.data(), 1, lines.size(), file));
    FreeFile(file);
    return content.ends_with("\n" PM_STATUS_STOPPING "\n");
}

bool lock_wal_sources() {
    core::Microseconds deadline = pg::now() + 2 * core::second;
    return std::ranges::all_of(wal_sources(), [&](const Source &source) {
        bool is_locked;
        while (!(is_locked = ConditionalLockRelationOid(source.relation, ShareRowExclusiveLock)) &&
               pg::now() < deadline)
            pg_usleep(5 * core::millisecond);
        return is_locked;
    });
}

void leave_to_triggers(XLogRecPtr origin) {
    // Capture that has failed is for a repair to notice.
    for (Source &source : wal_sources())
        if (source.wants_wal && source.proof == origin) {
            source.method = Method::Trigger;
            source.proof = add_capture_triggers(source);
            store_source(source);
        }
    remove_slot_record();
    ForceSyncCommit();
}

} // namespace trickle::feed
