// PostgreSQL: a source transaction's rows and the checkpoint are written in one transaction.
#include "destinations/options.hpp"
#include "destinations/postgres/statement.hpp"
#include "destinations/text.hpp"
#include "destinations/postgres/evolution.hpp"
#include "destinations/postgres/merge.hpp"

#include <set>
#include <utility>
#include <map>
#include <algorithm>

namespace trickle::destination::postgres {

namespace {

constexpr const char *of_this_sync = " WHERE sync = $1 AND is_staged = $2::text::boolean";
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
    bool write(const TrickleBatch &batch);
    void scan(std::uint32_t target);
    void swap_in(const char *expected);

  private:
    std::string name_of(std::size_t target, bool is_staged) const;
    /// Empty if one is missing. With `held`, a target that is left out counts only if it is among those.
    std::string oids_of(bool is_staged, const std::string *held = nullptr);
    std::string left_out_oids();
    std::span<const Table> tables();
    Parameters checkpoint_key(const std::vector<std::string> &more = {}) const;
    std::string lock_checkpoint(const char *expected);
    void require_other_tables();
    void drop_staged(const std::string &oids);
    void notice_foreign_keys(const std::string &oids);
    bool needs_spools(const TrickleBatch &batch);
    bool rejects_stray_actions(std::span<const TrickleRecord> records) const;
    void require_no_action_on_left_out(const Table &table, const std::string &staged);
    std::span<const Table> written_tables() const { return spools_ ? spools_->tables() : tables_; }
    bool moves(const TrickleRecord &record, std::span<const TrickleRecord> records) const;
    bool cannot_move(const TrickleRecord &record, std::span<const TrickleRecord> records) const;
    void follow_enums(const ServerError &error);
    void advance_sequences(std::span<const TrickleRecord> records);
    void run_merge(const std::string &sql);
    bool send_folded(std::span<const TrickleRecord> records);
    bool write_in_order(std::span<const TrickleRecord> records, bool checks_at_once);
    void run_or_refuse(const std::string &sql);
    Result find_others(const std::string &oids);
    void displace_others(const std::string &oids);
    void roll_back() { client_.run("ROLLBACK TO batch"); }

    const Host &host_;
    Client client_{host_};
    std::vector<Table> tables_;
    /// Their OIDs, when those were described.
    std::string foreign_keys_;
    bool is_in_transaction_ = false;
    std::optional<Spools> spools_;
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

std::string Connection::name_of(std::size_t target, bool is_staged) const {
    return is_staged ? "trickle_staged_" + hash_of(host_.sync.name) + "_" + std::to_string(target)
                     : live_name(host_.targets()[target]);
}

std::string Connection::oids_of(bool is_staged, const std::string *held) {
    std::string list, own = held ? "," + held->substr(1, held->size() - 2) + "," : "";
    std::set<std::string> seen;
    for (std::size_t i = 0; i < host_.targets().size(); i++) {
        std::string oid = oid_of(client_, name_of(i, is_staged));
        if (host_.targets()[i].is_left_out &&
            (is_staged || oid.empty() || (held && own.find("," + oid + ",") == own.npos)))
            continue;
        if (oid.empty())
            return "";
        if (!seen.insert(oid).second)
            throw Failure("two targets are the table " + name_of(i, is_staged));
        append(list, oid, ",");
    }
    return "{" + list + "}";
}

std::string Connection::left_out_oids() {
    std::string list;
    for (const TrickleTarget &target : host_.targets())
        if (std::string oid = target.is_left_out ? oid_of(client_, live_name(target)) : ""; !oid.empty())
            append(list, oid, ",");
    return "{" + list + "}";
}

std::span<const Table> Connection::tables() {
    while (tables_.size() < host_.targets().size()) {
        if (host_.targets()[tables_.size()].is_left_out) {
            tables_.emplace_back();
            continue;
        }
        Table table =
            Table::describe(client_, name_of(tables_.size(), host_.sync.is_staged), host_.targets()[tables_.size()]);
        table.has_outside_actions = table.has_actions && client_.run(R"(SELECT FROM pg_catalog.pg_constraint
            WHERE confrelid = $1::text::regclass AND conparentid = 0 AND conrelid <> ALL ($2::text::oid[])
                AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd')))",
                                                                     {table.name, oids_of(host_.sync.is_staged)})
                                                                 .rows() > 0;
        if (table.has_actions && std::ranges::any_of(host_.targets(), &TrickleTarget::is_left_out)) {
            Result chains = client_.run(R"(WITH k AS (SELECT conrelid, confrelid FROM pg_catalog.pg_constraint
                    WHERE confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
                SELECT FROM k AS near JOIN k AS far ON far.confrelid = near.conrelid AND far.conrelid <> near.conrelid
                WHERE near.confrelid = $1::text::regclass AND near.conrelid = ANY ($2::text::oid[]))",
                                        {table.name, left_out_oids()});
            table.acts_through_left_out = chains.rows() > 0;
        }
        tables_.push_back(std::move(table));
    }
    return tables_;
}

Parameters Connection::checkpoint_key(const std::vector<std::string> &more) const {
    Parameters parameters = {host_.sync.name, host_.sync.is_staged ? "t" : "f"};
    parameters.insert(parameters.end(), more.begin(), more.end());
    return parameters;
}

/// Returns the OIDs of its tables. Throws Fenced unless it is as expected.
std::string Connection::lock_checkpoint(const char *expected) {
    Result row = client_.run(std::string("SELECT tables FROM trickle_checkpoint") + of_this_sync +
                                 " AND checkpoint = $3 FOR UPDATE",
                             checkpoint_key({expected}));
    return row.rows() > 0 ? row.text() : throw Fenced();
}

Checkpoint Connection::read_checkpoint() {
    if (oid_of(client_, "trickle_checkpoint").empty())
        return {};
    Result row = client_.run(
        std::string("SELECT checkpoint, pg_catalog.translate(tables::text, '{}', ',,') FROM trickle_checkpoint") +
            of_this_sync,
        checkpoint_key());
    if (row.rows() == 0)
        return {};
    Checkpoint found{row.text(0, 0)};
    std::vector<std::size_t> places;
    for (std::uint32_t i = 0; i < host_.targets().size(); i++)
        if (!host_.targets()[i].is_left_out) {
            std::string oid = oid_of(client_, name_of(i, host_.sync.is_staged));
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
    std::string name = name_of(target, false), oid = oid_of(client_, name);
    if (oid.empty())
        return {};
    // In a transaction, since that makes row security raise rather than hide rows.
    client_.begin();
    Occupancy found{client_.run("SELECT FROM " + rows_of(client_, name) + " LIMIT 1").rows() > 0};
    if (!oid_of(client_, "trickle_checkpoint").empty()) {
        std::string own = std::string("SELECT FROM trickle_checkpoint") + of_this_sync;
        found.is_own = client_.run(own + " AND $3::text::oid = ANY (tables)", checkpoint_key({oid})).rows() > 0;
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

void Connection::run_or_refuse(const std::string &sql) {
    try {
        client_.run(sql);
    } catch (const ServerError &error) {
        error.is_of_data() ? throw Refusal(error.what()) : throw;
    }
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
                 checkpoint_key());
    std::string old_tables = lock_checkpoint(claim.expected);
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
            prepare_copy(client_, name_of(i, true), name_of(i, false), target);
        else
            prepare_table(client_, name_of(i, host_.sync.is_staged), target, claim.starts_afresh);
    }
    tables_.clear();
    tables();
    std::string oids = oids_of(host_.sync.is_staged, &old_tables);
    if (!claim.may_displace && find_others(oids).rows() > 0)
        throw Fenced();
    displace_others(oids);
    client_.send(std::string("UPDATE trickle_checkpoint SET checkpoint = $3, tables = $4::text::oid[]") + of_this_sync,
                 checkpoint_key({claim.next, oids}));
    client_.run("COMMIT");
}

/// Whether it is the DELETE of a change of key that is to be written as an UPDATE.
bool Connection::moves(const TrickleRecord &record, std::span<const TrickleRecord> records) const {
    return &record != &records.back() && is_change_of_key(record, (&record)[1]) &&
           needs_move(written_tables()[record.target], host_.targets()[record.target]);
}

/// Whether it is that of one which no UPDATE can write, while a DELETE would set off an action.
bool Connection::cannot_move(const TrickleRecord &record, std::span<const TrickleRecord> records) const {
    return &record != &records.back() && is_change_of_key(record, (&record)[1]) &&
           written_tables()[record.target].has_actions && !moves(record, records);
}

/// Returns false, and sends nothing, if the actions of foreign keys need the source's order.
bool Connection::send_folded(std::span<const TrickleRecord> records) {
    using Key = std::pair<std::uint32_t, std::string_view>;
    auto key_of = [](const TrickleRecord &record) { return Key(record.target, view(record.id)); };
    // For each key that a row has moved to, the DELETE of the one that it had before the batch.
    std::map<Key, const TrickleRecord *> origins;
    for (const TrickleRecord &record : records)
        if (record.operation == TRICKLE_DELETE) {
            if (written_tables()[record.target].has_outside_actions && cannot_move(record, records))
                return false;
            auto earlier = origins.extract(key_of(record));
            if (moves(record, records))
                origins[key_of((&record)[1])] = earlier ? earlier.mapped() : &record;
        }

    Statement truncates(host_.targets(), written_tables()), rows(host_.targets(), written_tables());
    std::set<const TrickleRecord *> moved;
    for (const TrickleRecord &record : records)
        if (auto origin = origins.find(key_of(record));
            origin != origins.end() && record.flags & TRICKLE_RECORD_FRESH &&
            !((record.flags | origin->second->flags) & TRICKLE_RECORD_SUPERSEDED)) {
            rows.add_move(*origin->second, record);
            moved.insert({origin->second, &record});
        }
    if (moved.size() != 2 * origins.size())
        return false;
    for (const TrickleRecord &record : records) {
        if (record.operation == TRICKLE_TRUNCATE)
            client_.be_patient();
        if (!(record.flags & TRICKLE_RECORD_SUPERSEDED) && !moved.contains(&record))
            (record.operation == TRICKLE_TRUNCATE ? truncates : rows).add(record, record.flags & TRICKLE_RECORD_FRESH);
    }
    truncates.send(client_);
    rows.send(client_);
    return true;
}

/// One record at a time, as the source wrote them. That finds the ones at fault, and gets past what only the source's
/// order allows, such as two rows that trade unique values. Returns whether none was rejected.
bool Connection::write_in_order(std::span<const TrickleRecord> records, bool checks_at_once) {
    constexpr std::size_t stride = 100;
    // This fails for a row of an earlier batch.
    run_or_refuse(checks_at_once ? "SET CONSTRAINTS ALL IMMEDIATE" : "SET CONSTRAINTS ALL DEFERRED");
    bool is_clean = true;
    for (std::size_t i = 0; i < records.size(); i++)
        for (std::size_t part = 0; part < 2 && cannot_move(records[i], records); part++, is_clean = false)
            host_.reject(i + part, "an identity or a key that may be null cannot change under a foreign key's action");
    if (!is_clean)
        return false;
    std::size_t skipped = 0;
    // The sync is to say what is wrong without waiting for the rest. It sends the batch again without those.
    Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
    for (std::size_t first = 0, bad = records.size();
         first < records.size() && (is_clean || Clock::now() < deadline);) {
        if (first == bad) {
            first += skipped, bad = records.size();
            continue;
        }
        // Where each statement begins. Those that truncate together stay together.
        std::vector<std::size_t> starts;
        std::size_t next = first;
        client_.send("SAVEPOINT stride");
        while (next < bad && starts.size() < stride) {
            Statement statement(host_.targets(), written_tables());
            starts.push_back(next);
            if (moves(records[next], records)) {
                statement.add_move(records[next], records[next + 1]);
                next += 2;
            } else
                do
                    statement.add(records[next++], false);
                while (next < bad && records[next - 1].operation == TRICKLE_TRUNCATE &&
                       records[next].operation == TRICKLE_TRUNCATE);
            statement.send(client_);
        }
        try {
            client_.run("RELEASE stride");
            first = next;
        } catch (const ServerError &error) {
            if (!error.is_of_data() || bad != records.size())
                throw;
            bad = starts.at(client_.passed() - 1);
            host_.reject(bad, error.what());
            // Or its INSERT would stand beside the row that has kept its old key.
            if (skipped = 1 + moves(records[bad], records); skipped > 1)
                host_.reject(bad + 1, error.what());
            is_clean = false;
            client_.send("ROLLBACK TO stride");
            client_.run("RELEASE stride");
        }
    }
    return is_clean;
}

/// One statement does for a single batch, unless it empties a table that others may refer to, and fills it again.
bool Connection::needs_spools(const TrickleBatch &batch) {
    auto empties_linked = [&](const TrickleRecord &record) {
        return record.operation == TRICKLE_TRUNCATE && tables_[record.target].is_linked &&
               client_.run("SELECT FROM " + tables_[record.target].rows + " LIMIT 1").rows() > 0;
    };
    return batch.next ? std::ranges::any_of(records_of(batch), empties_linked)
                      : std::ranges::any_of(tables_, &Table::is_linked);
}

/// If the batch has failed for a label that an enum lacks, it is sent again once that is there.
void Connection::follow_enums(const ServerError &error) {
    if (error.sqlstate != "22P02")
        return;
    // A new label cannot be used in the transaction that adds it.
    Client other(host_);
    other.begin();
    bool has_added = false;
    for (std::uint32_t target = 0; target < tables_.size(); target++)
        if (!host_.targets()[target].is_left_out)
            has_added |= add_labels(other, host_, target, name_of(target, host_.sync.is_staged));
    other.run("COMMIT");
    if (has_added)
        throw Fenced();
}

void Connection::advance_sequences(std::span<const TrickleRecord> records) {
    std::vector<std::vector<const TrickleText *>> rows(tables_.size());
    for (const TrickleRecord &record : records)
        if (record.operation <= TRICKLE_UPDATE && !host_.sync.is_staged)
            rows[record.target].push_back(record.values);
    for (std::size_t target = 0; target < rows.size(); target++)
        if (!rows[target].empty())
            postgres::advance_sequences(client_, tables_[target], rows[target]);
}

void Connection::run_merge(const std::string &sql) {
    client_.be_patient();
    client_.send("SET LOCAL enable_seqscan = on");
    client_.send("SET LOCAL enable_hashjoin = on");
    run_or_refuse(sql);
    run_or_refuse("SET CONSTRAINTS ALL IMMEDIATE");
}

/// How a batch may be written depends on them, and the destination's users add them at any time.
void Connection::notice_foreign_keys(const std::string &oids) {
    std::string now = client_
                          .run(R"(SELECT pg_catalog.array_agg(oid ORDER BY oid) FROM pg_catalog.pg_constraint
        WHERE contype = 'f' AND (confrelid = ANY ($1::text::oid[]) OR conrelid = ANY ($1::text::oid[])))",
                               {oids})
                          .text();
    if (std::exchange(foreign_keys_, now) != now)
        tables_.clear();
}

/// The rows of a target that is left out may refer to others than the source's do. An action would take those for its
/// own, and go on to tables that no swap mends.
bool Connection::rejects_stray_actions(std::span<const TrickleRecord> records) const {
    bool rejects = false;
    for (const TrickleRecord &record : records)
        if (const Table &table = tables_[record.target];
            table.acts_through_left_out && record.operation != TRICKLE_INSERT &&
            (record.operation != TRICKLE_UPDATE || !table.references.empty())) {
            host_.reject(&record - records.data(), "it could set off an action through a table that stands still");
            rejects = true;
        }
    return rejects;
}

bool Connection::write(const TrickleBatch &batch) {
    bool is_first = !std::exchange(is_in_transaction_, true);
    if (is_first) {
        client_.begin();
        spools_.reset();
        notice_foreign_keys(lock_checkpoint(batch.expected));
        tables();
        if (needs_spools(batch))
            spools_.emplace(client_, host_.targets(), tables_);
    }
    if (rejects_stray_actions(records_of(batch))) {
        if (is_first)
            client_.run("ROLLBACK");
        is_in_transaction_ = !is_first;
        return false;
    }
    // Deferred constraints are checked within the savepoint, so that a row can still be blamed.
    const char *check = batch.next && !spools_ ? "SET CONSTRAINTS ALL IMMEDIATE" : "SELECT";
    auto passes = [&](auto work) {
        try {
            return work(), true;
        } catch (const ServerError &error) {
            return error.is_of_data() ? (roll_back(), follow_enums(error), false) : throw;
        }
    };
    client_.send("SET CONSTRAINTS ALL DEFERRED");
    client_.send("SAVEPOINT batch");
    bool is_folded = send_folded(records_of(batch));
    client_.send(check);
    bool is_clean = true;
    if (!(passes([&] { client_.finish(true); }) && is_folded) &&
        !passes([&] { (is_clean = write_in_order(records_of(batch), false)) ? void(client_.run(check)) : void(); }))
        is_clean = write_in_order(records_of(batch), true);
    // Nothing more may come for a long time, and the checkpoint's row must not stay locked.
    if (!is_clean && is_first)
        return client_.run("ROLLBACK"), is_in_transaction_ = false;
    if (!is_clean)
        roll_back();
    client_.send("RELEASE batch");
    if (is_clean && spools_)
        spools_->note(client_, records_of(batch));
    if (is_clean)
        advance_sequences(records_of(batch));
    if (is_clean && batch.next) {
        if (spools_)
            run_merge(spools_->merge());
        client_.send(std::string("UPDATE trickle_checkpoint SET checkpoint = $3") + of_this_sync,
                     checkpoint_key({batch.next}));
        client_.send("COMMIT");
        is_in_transaction_ = false;
    }
    client_.finish();
    return is_clean;
}

void Connection::scan(std::uint32_t target) {
    std::string name = name_of(target, host_.sync.is_staged), columns;
    if (oid_of(client_, name).empty())
        return;
    for (const Table::Column &column : Table::describe(client_, name, host_.targets()[target]).columns)
        append(columns, column.name);
    client_.begin();
    client_.send("SET LOCAL enable_seqscan = on");
    client_.send("DECLARE trickle_scan NO SCROLL CURSOR FOR SELECT " + columns + " FROM " + rows_of(client_, name));
    std::vector<TrickleText> values(host_.targets()[target].column_count);
    for (Result rows(nullptr); (rows = client_.run("FETCH 500 FROM trickle_scan")).rows() > 0;)
        for (int row = 0; row < rows.rows(); row++) {
            for (int column = 0; TrickleText & value : values)
                value = rows.value(row, column++);
            host_.found({.values = values.data()});
        }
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
                              {table.name, left_out_oids()});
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
    std::string staged_tables = lock_checkpoint(expected);
    client_.be_patient();
    client_.send("DELETE FROM trickle_checkpoint WHERE sync = $1 AND NOT is_staged", {host_.sync.name});
    client_.send("SET CONSTRAINTS ALL DEFERRED");
    std::vector<Table> live(host_.targets().size());
    std::vector<Merge> merges;
    for (std::uint32_t i = 0; i < live.size(); i++)
        if (const TrickleTarget &target = host_.targets()[i]; !target.is_left_out) {
            prepare_table(client_, name_of(i, false), target, true);
            live[i] = Table::describe(client_, name_of(i, false), target);
            merges.push_back({i, name_of(i, true)});
        }
    client_.send("SET LOCAL enable_seqscan = on");
    client_.send("SET LOCAL enable_hashjoin = on");
    for (const Merge &each : merges)
        if (live[each.target].has_actions)
            require_no_action_on_left_out(live[each.target], each.from);
    displace_others(oids_of(false));
    if (!merges.empty())
        run_merge(merge(host_.targets(), live, merges));
    for (const Table &table : live)
        postgres::advance_sequences(client_, table);
    drop_staged(staged_tables);
    client_.send(std::string("UPDATE trickle_checkpoint SET is_staged = false, tables = $3::text::oid[]") +
                     of_this_sync,
                 checkpoint_key({oids_of(false)}));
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
