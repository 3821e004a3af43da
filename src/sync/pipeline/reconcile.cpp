// The destination is read at or past the generation's position, and so is the source, in either order. So a key is the
// same in both unless a transaction after that position has changed it. Where the destination stands still, repairing
// such a key would do no harm either: its changes are still to come, and the last of them decides.
#include "sync/pipeline/reconcile.hpp"

#include "feed/capture/pending.hpp"
#include "feed/buffers/reader.hpp"
#include "pg/fence.hpp"
#include "pg/session/process.hpp"
#include "pg/session/identity.hpp"
#include "relay/streams/capture.hpp"
#include "relay/control.hpp"
#include "relay/delivery/delivery.hpp"
#include "pg/values/json.hpp"
#include "relay/log/worker.hpp"
#include "sync/pipeline/batch.hpp"
#include "sync/pipeline/ledger.hpp"
#include "sync/mapping/mapper.hpp"
#include "relay/insertions/insertions.hpp"
#include "sync/pipeline/source.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::sync {

namespace {

using relay::Cell;

class Reconciler {
  public:
    Reconciler(const Generation &generation, Link &link, Purpose purpose, Oid table = InvalidOid)
        : generation_(generation), link_(link), purpose_(purpose), table_(table), mapper_(generation),
          ledger_(mapper_.targets(), mapper_.settings().format),
          is_truncated_(pg::make_array<bool>(mapper_.targets().all.size())) {}

    int64 run(void (*report)(void *, const Difference &), void *argument);
    /// These two are for one table. The first finds what is missing or different, and the second what is extra.
    void compare_rows(TableProgress &progress);
    /// Returns false if that cannot be done in pieces.
    bool compare_keys(TableProgress &progress);

  private:
    bool compares(Oid table) const {
        return OidIsValid(table_) ? table == table_ : purpose_ != Purpose::Verify || !mapper_.is_left_out(table);
    }
    void read_checkpoint();
    /// Calls `read(reader)` for each table that it compares.
    template <class Read>
    void read_source(Read read);
    /// Once both sides are read, it finds the keys that may differ with good reason.
    void find_excuses();
    /// Calls `visit(line, problem)` for each other key that differs.
    template <class Visit>
    void each_difference(Visit visit);
    void await_order(const core::Frontier &frontier) const;
    void read_backlog(relay::Standing standing);
    const char *problem_of(const Ledger::Line &line) const;
    void repair(bool deletes);
    [[noreturn]] void refuse(const char *reason) const;

    const Generation &generation_;
    Link &link_;
    Purpose purpose_;
    /// If it compares only one, and the sync goes on meanwhile.
    Oid table_;
    Mapper mapper_;
    Ledger ledger_;
    relay::Shape shape_;
    /// For each target.
    pg::Vector<Mapping *> mappings_;
    bool *is_truncated_;
    pg::Vector<uint64> excused_;
    Bookmark::Text checkpoint_;
    MemoryContext row_context_ = pg::make_context("trickle row");
};

void Reconciler::refuse(const char *reason) const {
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("cannot reconcile sync \"%s\": %s", generation_.definition.name, reason),
            errhint("Try again once the view trickle.syncs shows it ACTIVE, and past its snapshot."));
    pg_unreachable();
}

void Reconciler::read_checkpoint() {
    bool is_intact = link_.read_checkpoint(checkpoint_);
    std::optional<Bookmark> there = Bookmark::parse(checkpoint_.data());
    if (generation_.is_in_snapshot() || relay::has_insertions(generation_.group().stream, generation_.id()))
        refuse("it has yet to write its snapshot");
    if (!generation_.stale_tables.empty())
        refuse("some of its tables stand still until they are rebuilt");
    if (purpose_ != Purpose::List &&
        !(is_intact && there && there->instance == present_instance() && there->seed == generation_.seed() &&
          there->token <= generation_.token && there->version >= generation_.written_version))
        refuse("the destination is not at its checkpoint");
}

void Reconciler::await_order(const core::Frontier &frontier) const {
    auto is_ordered = [&] {
        core::Frontier cursor = feed::find_cursor(generation_.group().stream).value_or(frontier);
        return std::ranges::none_of(shape_.leaves(),
                                    [&](Oid leaf) { return feed::has_backlog(leaf, cursor, frontier); });
    };
    core::Microseconds deadline = pg::now() + mapper_.settings().timeout * core::millisecond;
    for (relay::await_relay(); !is_ordered(); relay::await_relay())
        if (pg::now() > deadline)
            refuse("the relay is behind");
}

template <class Read>
void Reconciler::read_source(Read read) {
    relay::Stream stream = relay::find_stream(generation_.group().stream).value_or(relay::Stream{});
    const relay::Selection &selection = generation_.standing.selection;
    relay::Shape locked = generation_.present_shape();
    locked.tables.keep_if([&](const relay::Table &table) { return compares(table.root); });
    pg::Vector<Oid> trees, leaves = locked.leaves();
    // Before their partitions, as DDL does.
    for (const relay::Table &table : locked.tables)
        if (get_rel_relkind(table.root) == RELKIND_PARTITIONED_TABLE) {
            LockRelationOid(table.root, AccessShareLock);
            for (Oid member : pg::oids(find_all_inheritors(table.root, AccessShareLock, nullptr)))
                trees.push_back(member);
        }
    for (Oid leaf : leaves) {
        // Its uncommitted rows would be taken for the source's.
        if (CheckRelationOidLockedByMe(leaf, RowExclusiveLock, true))
            ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
                    errmsg("cannot reconcile a sync in a transaction that has written to its tables"),
                    errhint("Commit first."));
        LockRelationOid(leaf, AccessShareLock);
    }
    PushCopiedSnapshot(GetLatestSnapshot());
    core::Frontier frontier = feed::current_frontier();
    shape_ = selection.applied_to(relay::present_shape(stream, GetActiveSnapshot()));
    if (shape_.tables.size() != mapper_.targets().all.size())
        refuse("its tables have changed");
    for (const relay::Table &table : shape_.tables) {
        Mapper::Entry entry = mapper_.of(table, 1);
        if (mappings_.push_back(entry.mapping) == nullptr)
            refuse("its mapping or its table has changed");
        if (compares(table.root))
            read(SourceReader(ledger_, table, entry, purpose_ == Purpose::Repair));
    }
    PopActiveSnapshot();
    leaves.append(trees);
    for (Oid relation : leaves)
        UnlockRelationOid(relation, AccessShareLock);
    if (generation_.can_run())
        await_order(frontier);
}

void Reconciler::read_backlog(relay::Standing standing) {
    standing.checkpoint = generation_.standing.checkpoint;
    Mapper mapper(generation_);
    auto take = [&](const relay::Change &change) {
        if (mapper.passes_over(change))
            return true;
        if (!change.old_cells && !change.new_cells) {
            bool is_truncate = pg::payload(change.get(relay::Change::op)) == "TRUNCATE";
            if (const Target *target = is_truncate ? mapper.targets().find(change.table->root) : nullptr)
                is_truncated_[mapper.targets().index_of(target)] = true;
            else if (is_truncate || mapper.judge(change) != Mapper::News::Nothing)
                refuse("a change to its tables is on its way");
            return true;
        }
        if (!compares(change.table->root))
            return true;
        Mapper::Entry entry = mapper.of(change);
        if (entry.mapping == nullptr)
            refuse("its mapping or its table has changed");
        TextStore store;
        for (const Cell *row : {change.old_cells, change.new_cells})
            if (TrickleRecord record{.target = entry.target}; row && entry.mapping->add_key(record, row, store))
                ledger_.add(Ledger::pending, record, false);
        return true;
    };
    relay::Delivered delivered = relay::deliver(standing, {}, false, relay::Sink::of(take, relay::Form::Cells));
    if (OidIsValid(table_) &&
        (standing.position() < standing.progress.retained_after || delivered.place.passed() < standing.progress.head))
        refuse("it took longer than its stream's resume_window");
}

/// Null if there is none.
const char *Reconciler::problem_of(const Ledger::Line &line) const {
    const char *problem = line.is_pending ? nullptr : line.problem();
    if (problem == nullptr || is_truncated_[line.record().target])
        return nullptr;
    Oid table = mapper_.targets().all[static_cast<int>(line.record().target)].table;
    return std::ranges::binary_search(excused_, row_hash(table, line.record().id)) ? nullptr : problem;
}

/// Extra rows go first, since one may stand in the way of a missing one.
void Reconciler::repair(bool deletes) {
    ledger_.rewind();
    MemoryContext context = pg::make_context("trickle batch");
    int64 seed = generation_.seed(), version = Bookmark::parse(checkpoint_.data()).value_or(Bookmark{}).version;
    auto write_some = [&] {
        pg::Vector<TrickleRecord> records;
        std::optional<Ledger::Line> line;
        while (MemoryContextMemAllocated(context, false) < Batch::max_bytes && (line = ledger_.next()))
            if (problem_of(*line) && deletes == !line->source &&
                (deletes || line->source->digest != Ledger::unmappable)) {
                TrickleRecord &record = records.push_back(line->record());
                record.operation = deletes ? TRICKLE_DELETE : TRICKLE_UPDATE;
                record.flags = TRICKLE_RECORD_ENDS_TRANSACTION;
                record.change_id = {"", 0};
            }
        for (pg::Vector<Rejection> rejections; !records.empty();) {
            rejections = link_.write({records.begin(), records.span().size(), checkpoint_.data(), checkpoint_.data(),
                                      seed, version = pg::next_token(version), true});
            if (rejections.empty())
                break;
            ereport(
                WARNING, errcode(pg::poison_record),
                errmsg("could not repair %d rows, the first for this: %s", rejections.size(), rejections[0].message));
            for (const Rejection &rejection : rejections)
                records[static_cast<int>(rejection.record)].flags = 0;
            records.keep_if([](const TrickleRecord &record) { return record.flags != 0; });
        }
        return line.has_value();
    };
    while (pg::in_context(context, write_some))
        MemoryContextReset(context);
    MemoryContextDelete(context);
}

void Reconciler::find_excuses() {
    // Dropping a sync does not wait for this, and frees its group's number for another.
    Generation now = Generation::of(relay::Standing::of(generation_.group()));
    if (now.number != generation_.number)
        refuse("it has been dropped meanwhile");
    if (now.seed() != generation_.seed() || now.earliest_version != generation_.earliest_version)
        refuse("its rows have been sent anew meanwhile");
    if (generation_.can_run())
        read_backlog(now.standing);
    for (const Poison &poison :
         purpose_ == Purpose::Verify ? relay::poisons_of(generation_.id()) : pg::Vector<Poison>())
        if (poison.state != Poison::State::Superseded)
            excused_.push_back(poison.row_hash);
    std::ranges::sort(excused_);
}

template <class Visit>
void Reconciler::each_difference(Visit visit) {
    find_excuses();
    auto compare_line = [&] {
        std::optional<Ledger::Line> line = ledger_.next();
        if (const char *problem = line ? problem_of(*line) : nullptr)
            visit(*line, problem);
        return line.has_value();
    };
    for (ledger_.rewind(); pg::in_context(row_context_, compare_line); MemoryContextReset(row_context_))
        CHECK_FOR_INTERRUPTS();
}

int64 Reconciler::run(void (*report)(void *, const Difference &), void *argument) {
    read_checkpoint();
    // First, since DDL on the source and the writers behind that must not wait for a slow destination.
    for (const Target &target : mapper_.targets().all)
        if (compares(target.table))
            ledger_.add_destination(link_, target);
    pg::wait_point("sync_scanned");
    read_source([](SourceReader reader) { reader.read_all(); });
    int64 count = 0;
    each_difference([&](const Ledger::Line &line, const char *problem) {
        const TrickleRecord &record = line.record();
        Mapping &mapping = *mappings_[static_cast<int>(record.target)];
        if (++count && report)
            report(argument,
                   {mapping.target().source,
                    line.source ? pg::from_utf8(view(record.key)) : mapping.renderer().key_of_id(view(record.id)),
                    problem});
    });
    if (purpose_ == Purpose::Repair && count > 0) {
        repair(true);
        repair(false);
    }
    ledger_.end();
    return count;
}

void Reconciler::compare_rows(TableProgress &progress) {
    read_checkpoint();
    uint32 target = mapper_.targets().index_of(mapper_.targets().find(table_));
    pg::Vector<TrickleRecord> keys;
    read_source([&](SourceReader reader) { keys = reader.read_piece(progress); });
    if (!keys.empty())
        link_.look_up(target, keys.span(), [&](const TrickleRecord &row) { ledger_.add_found(target, row); });
    pg::wait_point("sync_scanned");
    each_difference([&](const Ledger::Line &line, const char *) { progress.differences += line.source.has_value(); });
    ledger_.end();
}

bool Reconciler::compare_keys(TableProgress &progress) {
    read_checkpoint();
    uint32 target = mapper_.targets().index_of(mapper_.targets().find(table_));
    pg::Vector<std::string_view> ids;
    progress.cursor = link_.list_keys(target, progress.cursor, [&](const TrickleRecord &row) {
        if (TrickleText id = ledger_.add_found(target, row); id.data)
            ids.push_back(pnstrdup(id.data, id.size));
    });
    pg::wait_point("sync_scanned");
    bool has_read = false;
    read_source([&](SourceReader reader) { has_read = reader.read_rows_with(ids.span()); });
    if (has_read)
        each_difference([&](const Ledger::Line &line, const char *) { progress.differences += !line.source; });
    ledger_.end();
    return has_read;
}

} // namespace

int64 reconcile(const Generation &generation, Link &link, Purpose purpose, void (*report)(void *, const Difference &),
                void *argument) {
    int64 count = 0;
    pg::run_logged_in_as(generation.owner(),
                         [&] { count = Reconciler(generation, link, purpose).run(report, argument); });
    return count;
}

bool compare_piece(const Generation &generation, const Target &target, TableProgress &progress) {
    generation.endpoint().require_reconciliation();
    Link *link = generation.link(false);
    bool is_last = true;
    pg::run_logged_in_as(generation.owner(), [&] {
        auto reconciler = [&] { return Reconciler(generation, *link, Purpose::List, target.table); };
        bool has_pieces = link->reads_in_pieces() && !target.key.empty();
        if (has_pieces && progress.cursor == nullptr) {
            reconciler().compare_rows(progress);
            is_last = false;
        } else if (has_pieces && reconciler().compare_keys(progress)) {
            is_last = *progress.cursor == '\0';
        } else {
            progress.differences = reconciler().run(nullptr, nullptr);
        }
    });
    return is_last;
}

} // namespace trickle::sync
