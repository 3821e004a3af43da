#include "relay/group.hpp"

#include "feed/followers.hpp"
#include "pg/locks.hpp"
#include "relay/control.hpp"
#include "relay/readers.hpp"

extern "C" {
#include "utils/formatting.h"
}

namespace trickle::relay {

namespace {

constexpr pg::Catalog groups = control("consumer_group");
constexpr pg::Catalog groups_by_name = control("consumer_group", "consumer_group_by_name");
constexpr pg::Catalog holds = control("hold");
constexpr pg::Catalog written = control("own_write");

Group group_from(const pg::Row &row) {
    return {.id = row.oid(0),
            .stream = row.oid(1),
            .name = row.string(2),
            .owner = row.oid(3),
            .start = row.keyword<Start>(4, start_names),
            .options = Options(row[5]),
            .handler = row.string(6),
            .search_path = row.string(7),
            .is_paused = DatumGetBool(row[8]),
            .poison_change = row.string(9),
            .poison_position = row.is_null(10) ? 0 : row.int8(10),
            .error = row.string(11),
            .reseed_count = row.int8(12),
            .reseed_reason = row.string(13),
            .function_owners = pg::oid_array_items(row[14]),
            .reader = row.string(15),
            .reader_options = Options(row[16])};
}

pg::Vector<Group> groups_from(const pg::Vector<pg::Row> &rows) {
    pg::Vector<Group> all;
    for (const pg::Row &row : rows)
        all.push_back(group_from(row));
    return all;
}

} // namespace

const char *Group::kind() const {
    return reader ? asc_tolower(reader, strlen(reader)) : handler ? "transformation" : "group";
}

const char *Group::description() const {
    return psprintf("%s \"%s\" of stream \"%s\"", kind(), name, get_rel_name(stream));
}

std::optional<Group> find_group(feed::Consumer id, Snapshot snapshot) {
    std::optional<pg::Row> row = groups.find({id}, snapshot);
    return row ? std::optional(group_from(*row)) : std::nullopt;
}

std::optional<Group> find_group(Oid stream, const char *name) {
    std::optional<pg::Row> row = groups_by_name.find({stream, CStringGetTextDatum(name)});
    return row ? std::optional(group_from(*row)) : std::nullopt;
}

std::optional<Group> find_named(const char *name) {
    for (const Group &group : all_groups())
        if ((group.handler || group.reader) && strcmp(group.name, name) == 0)
            return group;
    return std::nullopt;
}

pg::Vector<Group> groups_of(Oid stream, Snapshot snapshot) {
    return groups_from(groups_by_name.select({stream}, snapshot));
}

pg::Vector<Group> all_groups() {
    return groups_from(groups.select({}));
}

void add_group(Group &group) {
    group.id = feed::add_follower(group.stream, OidIsValid(group.owner) ? group.owner : pg::owner_of(group.stream),
                                  group.description());
    pg::lock(pg::Lock::Group, group.id, ExclusiveLock);
    store_group(group);
}

void store_group(const Group &group) {
    groups.put({group.id}, {group.id, group.stream, CStringGetTextDatum(group.name), group.owner,
                            CStringGetTextDatum(start_names[static_cast<int>(group.start)]), group.options.datum(),
                            pg::text_or_null(group.handler), CStringGetTextDatum(group.search_path),
                            BoolGetDatum(group.is_paused), pg::text_or_null(group.poison_change),
                            group.poison_change ? Int64GetDatum(group.poison_position) : pg::NullableValue(),
                            pg::text_or_null(group.error), Int64GetDatum(group.reseed_count),
                            pg::text_or_null(group.reseed_reason), pg::oid_array(group.function_owners.span()),
                            pg::text_or_null(group.reader), group.reader_options.datum()});
}

void remove_group(feed::Consumer id) {
    pg::lock(pg::Lock::Group, id, ExclusiveLock);
    pg::lock(pg::Lock::Follower, id, ExclusiveLock);
    for (const char *table :
         {"consumer_group", "selection", "checkpoint", "lease", "hold", "own_write", "quarantine", "replay"})
        control(table).remove({id});
    readers.forget(id);
    feed::remove_follower(id);
}

Group lock_group(const Group &group) {
    pg::lock(pg::Lock::Group, group.id, ExclusiveLock);
    std::optional<Group> now = find_group(group.id);
    if (!now || now->stream != group.stream || strcmp(now->name, group.name) != 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("group \"%s\" has been dropped", group.name),
                errhint("Create it again."));
    return now.value_or(group);
}

Hold get_hold(feed::Consumer group, Snapshot snapshot) {
    std::optional<pg::Row> row = holds.find({group}, snapshot);
    return row ? Hold{row->int8(1), DatumGetBool((*row)[2])} : Hold{};
}

void store_hold(feed::Consumer group, const Hold &hold) {
    holds.put({group}, {group, Int64GetDatum(hold.skipped_through), BoolGetDatum(hold.is_cut_off)});
}

bool is_own_write(feed::Consumer group, core::Xid xid) {
    return written.find({group, UInt64GetDatum(xid)}).has_value();
}

void note_own_writes(const Group &group) {
    Datum xid = UInt64GetDatum(U64FromFullTransactionId(GetTopFullTransactionId()));
    // TRUNCATE takes a stronger lock than other writes.
    auto is_written = [](Oid table) { return CheckRelationOidLockedByMe(table, RowExclusiveLock, true); };
    if (std::ranges::any_of(feed::subscriptions_of(group.stream), is_written, &feed::Subscription::source))
        written.put({group.id, xid}, {group.id, xid});
}

void forget_own_writes(feed::Consumer group, const core::Frontier &passed) {
    for (std::optional<pg::Row> row; (row = written.nearest({group, row ? (*row)[1] : UInt64GetDatum(0)})) &&
                                     passed.sees(DatumGetUInt64((*row)[1]));)
        written.remove({group, (*row)[1]});
}

} // namespace trickle::relay
