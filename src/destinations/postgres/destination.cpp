// PostgreSQL: claiming a sync's tables, and swapping a rebuild in.
#include "destinations/options.hpp"
#include "destinations/postgres/evolution.hpp"
#include "destinations/postgres/writer.hpp"
#include "destinations/text.hpp"
#include "destinations/postgres/reader.hpp"

#include <algorithm>
#include <set>

namespace trickle::destination::postgres {

namespace {

/// Of the syncs that have one of the tables $2, or share rows with it as a partition does with its parent.
constexpr const char *of_other_syncs = R"( WHERE sync <> $1 AND tables && ARRAY(
    SELECT kin FROM pg_catalog.unnest($2::text::oid[]) AS t, LATERAL (
        SELECT t UNION SELECT relid::oid FROM pg_catalog.pg_partition_tree(t)
        UNION SELECT relid::oid FROM pg_catalog.pg_partition_ancestors(t)) AS k (kin)))";

class Connection {
  public:
    explicit Connection(const Host &host);

    Checkpoint read_checkpoint();
    Occupancy inspect(std::uint32_t target);
    void claim(const TrickleClaim &claim);
    bool write(const TrickleBatch &batch) { return writer_.write(batch); }
    void scan(std::uint32_t target) { reader_of(target).scan(); }
    void look_up(std::uint32_t target, std::span<const TrickleRecord> keys) { reader_of(target).look_up(keys); }
    std::string list_keys(std::uint32_t target, const std::string &cursor) {
        return reader_of(target).list_keys(cursor);
    }
    void swap_in(const char *expected);

  private:
    Reader reader_of(std::uint32_t target) {
        return {host_, client_, target, store_.name_of(target, host_.sync.is_staged)};
    }
    void require_other_tables();
    Result find_others(const std::string &oids);
    void displace_others(const std::string &oids);
    void drop_staged(const std::string &oids);
    void require_no_action_on_left_out(const Table &table, const std::string &staged);

    const Host &host_;
    Client client_{host_};
    Store store_{host_, client_};
    Writer writer_{host_, client_, store_};
};

Connection::Connection(const Host &host) : host_(host) {
    require_other_tables();
}

/// By default a target has its source's name, so a server that is this very database would have its tables emptied.
void Connection::require_other_tables() {
    if (client_
            .run(R"(SELECT (extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::bigint || ' ' || oid
            FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())")
            .text() != host_.sync.origin)
        return;
    std::set<std::string> sources;
    for (const TrickleTarget &target : host_.targets())
        sources.insert(oid_of(client_, target.source));
    sources.erase("");
    for (const TrickleTarget &target : host_.targets())
        if (sources.contains(oid_of(client_, live_name(target))))
            throw Failure("target " + live_name(target) +
                          " is a table that the sync reads; name another in the option \"targets\"");
}

Checkpoint Connection::read_checkpoint() {
    if (oid_of(client_, "trickle_checkpoint").empty())
        return {};
    Result row = client_.run(
        std::string("SELECT checkpoint, pg_catalog.translate(tables::text, '{}', ',,') FROM trickle_checkpoint") +
            of_this_sync,
        store_.checkpoint_key());
    if (row.rows() == 0)
        return {};
    Checkpoint found{row.text(0, 0)};
    std::vector<std::size_t> places;
    for (std::uint32_t i = 0; i < host_.targets().size(); i++)
        if (!host_.targets()[i].is_left_out) {
            std::string oid = oid_of(client_, store_.name_of(i, host_.sync.is_staged));
            std::size_t place = oid.empty() ? std::string::npos : row.text(0, 1).find("," + oid + ",");
            place == std::string::npos ? found.lost_targets.push_back(i) : places.push_back(place);
        }
    found.is_intact = found.lost_targets.empty();
    // Otherwise tables have traded names.
    return std::ranges::is_sorted(places) ? found : Checkpoint{found.text, false};
}

Result Connection::find_others(const std::string &oids) {
    return client_.run(std::string("SELECT sync, checkpoint FROM trickle_checkpoint") + of_other_syncs,
                       {host_.sync.name, oids});
}

Occupancy Connection::inspect(std::uint32_t target) {
    std::string name = store_.name_of(target, false), oid = oid_of(client_, name);
    if (oid.empty())
        return {};
    // In a transaction, since that makes row security raise rather than hide rows.
    client_.begin();
    Occupancy found{client_.run("SELECT FROM " + rows_of(client_, name) + " LIMIT 1").rows() > 0};
    if (!oid_of(client_, "trickle_checkpoint").empty()) {
        std::string own = std::string("SELECT FROM trickle_checkpoint") + of_this_sync;
        found.is_own = client_.run(own + " AND $3::text::oid = ANY (tables)", store_.checkpoint_key({oid})).rows() > 0;
        if (Result others = find_others("{" + oid + "}"); others.rows() > 0) {
            found.other_sync = others.text(0, 0);
            found.other_checkpoint = others.text(0, 1);
        }
    }
    client_.run("COMMIT");
    return found;
}

void Connection::drop_staged(const std::string &oids) {
    Result names = client_.run(R"(SELECT oid::regclass FROM pg_catalog.pg_class
        WHERE oid = ANY ($1::text::oid[]) AND pg_catalog.starts_with(relname, 'trickle_staged_'))",
                               {oids});
    for (int i = 0; i < names.rows(); i++)
        client_.send("DROP TABLE " + names.text(i));
}

void Connection::displace_others(const std::string &oids) {
    client_.send(std::string("UPDATE trickle_checkpoint SET checkpoint = $3 || checkpoint, tables = '{}'") +
                     of_other_syncs,
                 {host_.sync.name, oids, TRICKLE_DISPLACED});
}

void Connection::claim(const TrickleClaim &claim) {
    client_.begin();
    client_.send("SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('trickle_checkpoint'))");
    if (oid_of(client_, "trickle_checkpoint").empty())
        client_.send(R"(CREATE TABLE trickle_checkpoint (
            sync text, is_staged boolean, checkpoint text NOT NULL, tables oid[] NOT NULL,
            PRIMARY KEY (sync, is_staged)))");
    client_.send("INSERT INTO trickle_checkpoint VALUES ($1, $2::text::boolean, '', '{}') ON CONFLICT DO NOTHING",
                 store_.checkpoint_key());
    std::string old_tables = store_.lock_checkpoint(claim.expected);
    client_.be_patient();
    if (host_.sync.is_staged && claim.starts_afresh)
        drop_staged(old_tables);
    for (std::uint32_t i = 0; i < host_.targets().size(); i++) {
        const TrickleTarget &target = host_.targets()[i];
        if (target.is_left_out)
            continue;
        if (!host_.sync.is_staged)
            follow_source(client_, host_, i);
        if (host_.sync.is_staged && claim.starts_afresh)
            prepare_copy(client_, store_.name_of(i, true), store_.name_of(i, false), target);
        else
            prepare_table(client_, store_.name_of(i, host_.sync.is_staged), target, claim.starts_afresh);
    }
    store_.forget_tables();
    store_.tables();
    std::string oids = store_.oids_of(host_.sync.is_staged, &old_tables);
    if (!claim.may_displace && find_others(oids).rows() > 0)
        throw Fenced();
    displace_others(oids);
    client_.send(std::string("UPDATE trickle_checkpoint SET checkpoint = $3, tables = $4::text::oid[]") + of_this_sync,
                 store_.checkpoint_key({claim.next, oids}));
    client_.run("COMMIT");
}

/// A target that keeps its rows would not get back those that an action changes, when a row that they refer to goes.
void Connection::require_no_action_on_left_out(const Table &table, const std::string &staged) {
    Result keys = client_.run(R"(SELECT conname, conrelid::regclass, attname, (
            SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = conrelid AND attnum = k.own)
        FROM pg_catalog.pg_constraint, ROWS FROM (pg_catalog.unnest(conkey), pg_catalog.unnest(confkey)) AS k (own, other),
            pg_catalog.pg_attribute
        WHERE confrelid = $1::text::regclass AND conrelid = ANY ($2::text::oid[]) AND attrelid = confrelid
            AND attnum = k.other AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
        ORDER BY conrelid, conname)",
                              {table.name, store_.left_out_oids()});
    for (int row = 0, first = 0; first < keys.rows(); first = row) {
        std::string name = keys.text(first, 0), child = keys.text(first, 1), match;
        bool is_mapped = true;
        for (; row < keys.rows() && keys.text(row, 0) == name && keys.text(row, 1) == child; row++) {
            std::string column = quoted_name(keys.text(row, 2));
            is_mapped &= std::ranges::count(table.columns, column, &Table::Column::name) > 0;
            append(match, "p." + column + " = c." + quoted_name(keys.text(row, 3)), " AND ");
        }
        auto has_parent = [&](const std::string &rows) {
            return std::string("EXISTS (SELECT FROM ").append(rows).append(" p WHERE ").append(match).append(")");
        };
        std::string orphans = "SELECT FROM " + rows_of(client_, child);
        orphans.append(" c WHERE ").append(has_parent(table.rows)).append(" AND NOT ").append(has_parent(staged));
        if (is_mapped && client_.run(orphans + " LIMIT 1").rows() > 0)
            throw Refusal("foreign key " + quoted_name(name) + " would change rows of " + child +
                          ", which refer to rows that the rebuild of " + table.name + " lacks");
    }
}

/// It copies the rows rather than rename the table, which so keeps its grants, views and foreign keys.
void Connection::swap_in(const char *expected) {
    client_.begin();
    std::string staged_tables = store_.lock_checkpoint(expected);
    client_.be_patient();
    client_.send("DELETE FROM trickle_checkpoint WHERE sync = $1 AND NOT is_staged", {host_.sync.name});
    client_.send("SET CONSTRAINTS ALL DEFERRED");
    std::vector<Table> live(host_.targets().size());
    std::vector<Merge> merges;
    for (std::uint32_t i = 0; i < live.size(); i++)
        if (const TrickleTarget &target = host_.targets()[i]; !target.is_left_out) {
            prepare_table(client_, store_.name_of(i, false), target, true);
            live[i] = Table::describe(client_, store_.name_of(i, false), target);
            merges.push_back({i, store_.name_of(i, true)});
        }
    client_.send("SET LOCAL enable_seqscan = on");
    client_.send("SET LOCAL enable_hashjoin = on");
    for (const Merge &each : merges)
        if (live[each.target].has_actions)
            require_no_action_on_left_out(live[each.target], each.from);
    displace_others(store_.oids_of(false));
    if (!merges.empty())
        store_.run_merge(merge(host_.targets(), live, merges));
    for (const Table &table : live)
        postgres::advance_sequences(client_, table);
    drop_staged(staged_tables);
    client_.send(std::string("UPDATE trickle_checkpoint SET is_staged = false, tables = $3::text::oid[]") +
                     of_this_sync,
                 store_.checkpoint_key({store_.oids_of(false)}));
    client_.run("COMMIT");
}

constexpr TrickleOption options[] = {
    {"url", 0, check_url},   {connection_options[0]}, {connection_options[1]}, {connection_options[2]},
    {connection_options[3]}, {connection_options[4]}, ca_file_option,          user_option,
    password_option,         cert_file_option,        key_file_option,         {}};

constexpr TrickleDestination destination = describe<Connection>(
    TRICKLE_TRANSACTIONAL_BATCHES | TRICKLE_IDEMPOTENT_UPSERTS | TRICKLE_DELETES | TRICKLE_COLOCATED_CHECKPOINT |
        TRICKLE_RECONCILIATION | TRICKLE_ALIAS_SWAP | TRICKLE_WHOLE_TRANSACTIONS | TRICKLE_PARTIAL_SWAP,
    TRICKLE_FORMAT_COLUMNS, options);

} // namespace

} // namespace trickle::destination::postgres

const TrickleDestination *trickle_destination() {
    return &trickle::destination::postgres::destination;
}
