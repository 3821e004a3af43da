#include "table/definition/capture.hpp"

#include "feed/capture/method.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/definition.hpp"
#include "table/immediate/immediate.hpp"
#include "table/rollups/partitioning.hpp"

namespace trickle::table {

namespace {

pg::Vector<Oid> itself_if_decoded(Oid relation) {
    auto wants_wal = [](Oid table) { return feed::find_source(table).value_or(feed::Source{}).wants_wal; };
    bool is_decoded = get_rel_relkind(relation) == RELKIND_PARTITIONED_TABLE
                          ? std::ranges::any_of(plan::tables_of(relation, true), wants_wal)
                          : wants_wal(relation);
    return is_decoded ? pg::Vector<Oid>{relation} : pg::Vector<Oid>();
}

void hand_on_capture(Oid, const pg::Migration &migration) {
    Oid successor = migration.swaps[0].to;
    if (ErrorData *error = pg::attempt_on_data([&] { set_capture(successor, feed::Method::Wal, true); }))
        ereport(
            NOTICE,
            errmsg("\"%s\" is not captured from the WAL, as the table that had its name was", get_rel_name(successor)),
            errdetail("%s", error->message));
}

} // namespace

const pg::Follower capture_follower = {.kind = "source",
                                       .users_of = itself_if_decoded,
                                       .name_of = [](Oid table) -> const char * { return get_rel_name(table); },
                                       .follow = hand_on_capture};

void set_capture(Oid relation, feed::Method wanted, bool is_deferred) {
    pg::require_owner(relation);
    LockRelationOid(relation, AccessShareLock);
    pg::Vector<Oid> tables = plan::tables_of(relation, true);
    for (Oid table : tables) {
        pg::require_owner(table);
        if (const char *obstacle = OidIsValid(stream_table_of(table)) ? "a stream table records its own changes"
                                                                      : plan::capture_obstacle(table))
            ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                    errmsg("cannot set the capture of \"%s\": %s", get_rel_name(relation), obstacle),
                    errhint("Name an ordinary or a partitioned table."));
        if (pg::Vector<Oid> readers = immediate_readers(table); wanted == feed::Method::Wal && !readers.empty())
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("cannot capture table \"%s\" from the WAL", get_rel_name(table)),
                    errdetail("IMMEDIATE stream table \"%s\" needs its changes before they are committed.",
                              get_rel_name(readers[0])),
                    errhint("Give that table another refresh mode first."));
    }
    if (tables.empty())
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("table \"%s\" has no partitions", get_rel_name(relation)),
                errhint("Create one first. Later ones are captured as the others are."));
    feed::set_method(relation, tables.span(), wanted, is_deferred);
}

} // namespace trickle::table
