#include "feed/promotion.hpp"

#include "pg/fence.hpp"
#include "pg/session/shared_memory.hpp"
#include "pg/trees/nodes.hpp"

#pragma GCC visibility push(default)
extern "C" {
#include "access/timeline.h"
#include "access/xlogrecovery.h"
#include "access/xlogutils.h"
#include "catalog/pg_control.h"
#include "executor/spi.h"
#include "replication/syncrep.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/procarray.h"
}
#pragma GCC visibility pop

namespace trickle::feed {

namespace {

pg::Vector<const char *> synchronous_standbys() {
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<const char *> names;
    SPI_connect();
    SPI_execute("SELECT application_name FROM pg_catalog.pg_stat_replication "
                "WHERE sync_priority OPERATOR(pg_catalog.>) 0 ORDER BY 1",
                false, 0);
    for (HeapTuple row : std::span(SPI_tuptable->vals, SPI_processed))
        pg::in_context(context, [&] { names.push_back(SPI_getvalue(row, SPI_tuptable->tupdesc, 1)); });
    SPI_finish();
    names.keep_if([](const char *name) { return name != nullptr; });
    return names;
}

bool is_listed(const char *standby) {
    const char *member = SyncRepConfig->member_names;
    for (int i = 0; i < SyncRepConfig->nmembers; i++, member += strlen(member) + 1)
        if (strcmp(member, "*") == 0 || pg_strcasecmp(member, standby) == 0)
            return true;
    return false;
}

/// The application_name under which this server was last a standby. Its settings may have been rewritten since.
std::string_view name_as_standby() {
    char *connection = pg::make_array<char>(MAXCONNINFO + 1);
    connection[0] = ' ';
    pg::with_spinlock(WalRcv->mutex, [&] { memcpy(connection + 1, WalRcv->conninfo, MAXCONNINFO); });
    constexpr std::string_view key = " application_name=";
    std::string_view rest = connection;
    if (rest.find(key) == std::string_view::npos)
        return *cluster_name ? cluster_name : "walreceiver";
    rest.remove_prefix(rest.find(key) + key.size());
    return rest.starts_with('\'') ? rest.substr(1, rest.find('\'', 1) - 1) : rest.substr(0, rest.find(' '));
}

bool follows_shutdown(XLogRecPtr position) {
    bool is_shutdown = false;
    // That part of the WAL may be gone.
    pg::attempt([&] {
        XLogReaderRoutine routine = {read_local_xlog_page, wal_segment_open, wal_segment_close};
        XLogReaderState *reader = XLogReaderAllocate(wal_segment_size, nullptr, &routine, nullptr);
        auto read = [&](XLogRecPtr start) {
            char *problem;
            XLogBeginRead(reader, start);
            return XLogReadRecord(reader, &problem);
        };
        const XLogRecord *first = reader ? read(position) : nullptr, *last = first ? read(first->xl_prev) : nullptr;
        is_shutdown =
            last && last->xl_rmid == RM_XLOG_ID && (last->xl_info & ~XLR_INFO_MASK) == XLOG_CHECKPOINT_SHUTDOWN;
        if (reader)
            XLogReaderFree(reader);
    });
    return is_shutdown;
}

} // namespace

std::optional<pg::Vector<const char *>> required_standbys(const pg::Vector<const char *> &known) {
    if (!SyncRepConfig || !*SyncRepStandbyNames || SyncRepConfig->nmembers != SyncRepConfig->num_sync)
        return pg::Vector<const char *>();
    pg::Vector<const char *> names = synchronous_standbys();
    if (names.size() < SyncRepConfig->num_sync && std::ranges::all_of(known, is_listed))
        return std::nullopt;
    return names.size() == SyncRepConfig->num_sync ? names : pg::Vector<const char *>();
}

XLogRecPtr wal_on_standbys() {
    XLogRecPtr least = PG_UINT64_MAX;
    for (WalSnd &sender : std::span(&WalSndCtl->walsnds[0], max_wal_senders)) {
        auto [pid, written] = pg::with_spinlock(sender.mutex, [&] { return std::pair(sender.pid, sender.write); });
        // One that sends logical changes is in a database.
        if (const PGPROC *process = pid != 0 && written != InvalidXLogRecPtr ? BackendPidGetProc(pid) : nullptr;
            process && !OidIsValid(process->databaseId))
            least = std::min(least, written);
    }
    return least;
}

bool has_promotion_lost_nothing(int64 timeline, const pg::Vector<const char *> &standbys) {
    std::span<TimeLineHistoryEntry *> history =
        pg::each<TimeLineHistoryEntry>(readTimeLineHistory(GetWALInsertionTimeLine()));
    // A server that has recovered from files, or to a target, knows nothing of what its primary did next.
    if (history.size() < 2 || history[1]->tli != timeline || recoveryTarget != RECOVERY_TARGET_UNSET ||
        GetWalRcvFlushRecPtr(nullptr, nullptr) < history[0]->begin)
        return false;
    return std::ranges::count(standbys, name_as_standby()) > 0 || follows_shutdown(history[0]->begin);
}

} // namespace trickle::feed
