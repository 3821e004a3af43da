#include "destinations/postgres/writer.hpp"

#include "destinations/postgres/evolution.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace trickle::destination::postgres {

/// Whether it is the DELETE of a change of key that is to be written as an UPDATE.
bool Writer::moves(const TrickleRecord &record, std::span<const TrickleRecord> records) const {
    return &record != &records.back() && is_change_of_key(record, (&record)[1]) &&
           needs_move(written_tables()[record.target], host_.targets()[record.target]);
}

/// Whether it is that of one which no UPDATE can write, while a DELETE would set off an action.
bool Writer::cannot_move(const TrickleRecord &record, std::span<const TrickleRecord> records) const {
    return &record != &records.back() && is_change_of_key(record, (&record)[1]) &&
           written_tables()[record.target].has_actions && !moves(record, records);
}

/// Returns false, and sends nothing, if the actions of foreign keys need the source's order.
bool Writer::send_folded(std::span<const TrickleRecord> records) {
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

void Writer::reject(std::size_t record, const ServerError &error) {
    Result key = error.sqlstate != "23503" ? Result(nullptr)
                                           : client_.run(R"(SELECT confrelid
        FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class AS c ON c.oid = conrelid
            JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
        WHERE nspname = $1::text AND relname = $2::text AND conname = $3::text)",
                                                         error.constraint);
    for (std::uint32_t target = 0; key.rows() > 0 && target < tables_.size(); target++)
        if (key.text() == oid_of(client_, store_.name_of(target, host_.sync.is_staged)))
            return host_.reject_reference(record, target, error.what());
    host_.reject(record, error.what());
}

/// One record at a time, as the source wrote them. That finds the ones at fault, and gets past what only the source's
/// order allows, such as two rows that trade unique values. Returns whether none was rejected.
bool Writer::write_in_order(std::span<const TrickleRecord> records, bool checks_at_once) {
    constexpr std::size_t stride = 100;
    // This fails for a row of an earlier batch.
    store_.run_or_refuse(checks_at_once ? "SET CONSTRAINTS ALL IMMEDIATE" : "SET CONSTRAINTS ALL DEFERRED");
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
            client_.send("ROLLBACK TO stride");
            client_.run("RELEASE stride");
            reject(bad, error);
            // Or its INSERT would stand beside the row that has kept its old key.
            if (skipped = 1 + moves(records[bad], records); skipped > 1)
                host_.reject(bad + 1, error.what());
            is_clean = false;
        }
    }
    return is_clean;
}

/// One statement does for a single batch, unless it empties a table that others may refer to, and fills it again.
bool Writer::needs_spools(const TrickleBatch &batch) {
    auto empties_linked = [&](const TrickleRecord &record) {
        return record.operation == TRICKLE_TRUNCATE && tables_[record.target].is_linked &&
               client_.run("SELECT FROM " + tables_[record.target].rows + " LIMIT 1").rows() > 0;
    };
    return batch.next ? std::ranges::any_of(records_of(batch), empties_linked)
                      : std::ranges::any_of(tables_, &Table::is_linked);
}

/// If the batch has failed for a label that an enum lacks, it is sent again once that is there.
void Writer::follow_enums(const ServerError &error) {
    if (error.sqlstate != "22P02")
        return;
    // A new label cannot be used in the transaction that adds it.
    Client other(host_);
    other.begin();
    bool has_added = false;
    for (std::uint32_t target = 0; target < tables_.size(); target++)
        if (!host_.targets()[target].is_left_out)
            has_added |= add_labels(other, host_, target, store_.name_of(target, host_.sync.is_staged));
    other.run("COMMIT");
    if (has_added)
        throw Fenced();
}

void Writer::advance_sequences(std::span<const TrickleRecord> records) {
    std::vector<std::vector<const TrickleText *>> rows(tables_.size());
    for (const TrickleRecord &record : records)
        if (record.operation <= TRICKLE_UPDATE && !host_.sync.is_staged)
            rows[record.target].push_back(record.values);
    for (std::size_t target = 0; target < rows.size(); target++)
        if (!rows[target].empty())
            postgres::advance_sequences(client_, tables_[target], rows[target]);
}

/// How a batch may be written depends on them, and the destination's users add them at any time.
void Writer::notice_foreign_keys(const std::string &oids) {
    std::string now = client_
                          .run(R"(SELECT pg_catalog.array_agg(oid ORDER BY oid) FROM pg_catalog.pg_constraint
        WHERE contype = 'f' AND (confrelid = ANY ($1::text::oid[]) OR conrelid = ANY ($1::text::oid[])))",
                               {oids})
                          .text();
    if (std::exchange(foreign_keys_, now) != now)
        store_.forget_tables();
}

/// The rows of a target that is left out may refer to others than the source's do. An action would take those for its
/// own, and go on to tables that no swap mends.
bool Writer::rejects_stray_actions(std::span<const TrickleRecord> records) const {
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

bool Writer::write(const TrickleBatch &batch) {
    bool is_first = !std::exchange(is_in_transaction_, true);
    if (is_first) {
        client_.begin();
        spools_.reset();
        notice_foreign_keys(store_.lock_checkpoint(batch.expected));
        tables_ = store_.tables();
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
            store_.run_merge(spools_->merge());
        client_.send(std::string("UPDATE trickle_checkpoint SET checkpoint = $3") + of_this_sync,
                     store_.checkpoint_key({batch.next}));
        client_.send("COMMIT");
        is_in_transaction_ = false;
    }
    client_.finish();
    return is_clean;
}

} // namespace trickle::destination::postgres
