#include "table/rollups/timeline.hpp"

#include "feed/buffers/writers.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/stages/block.hpp"

extern "C" {
#include "utils/partcache.h"
}

namespace trickle::table {

namespace {

/// An upstream refresh that takes in a longer period has fallen behind.
constexpr int64 max_upstream_period = 5 * USECS_PER_SEC;

/// Whether a function may read a source where the query does not show it.
bool has_hidden_reads(const plan::Circuit &circuit) {
    return circuit.recompute_stage() &&
           plan::mutable_call_besides_clock_in(plan::with_calls_settled(pg::node(circuit.undivided)));
}

} // namespace

pg::Vector<pg::ColumnType> captured_types(const plan::Source &source) {
    pg::Vector<pg::ColumnType> types;
    for (Form_pg_attribute column : pg::live_columns(source.table))
        if (bms_is_member(column->attnum, source.columns))
            types.push_back(pg::ColumnType::of(column));
    return types;
}

Node *captured_key(const plan::Circuit &circuit, const plan::Source &source) {
    Node *key = has_hidden_reads(circuit) ? nullptr : circuit.division.key_of(source.table);
    auto is_missing = [&](Node *node, int) {
        return IsA(node, Var) && !bms_is_member(castNode(Var, node)->varattno, source.columns);
    };
    return pg::any_node(key, is_missing) ? nullptr : pg::rewrite(key, [&](Node *node) {
        return IsA(node, Var) ? pg::ColumnType::of(node).var(
                                    1, bms_member_index(source.columns, castNode(Var, node)->varattno) + 1)
                              : nullptr;
    });
}

bool is_wholly_below(const Compiled &compiled, Oid partition, const plan::Cut &cut) {
    const plan::Circuit &circuit = compiled.circuit();
    List *bounds = make_ands_implicit(
        reinterpret_cast<Expr *>(eval_const_expressions(nullptr, pg::node(get_partition_qual_relid(partition)))));
    return bounds != NIL && std::ranges::all_of(circuit.sources, [&](const plan::Source &source) {
               if (!source.tables.contains(partition))
                   return true;
               Node *key = captured_key(circuit, source) ? circuit.division.key_of(source.table) : nullptr;
               Node *own = pg::rewrite(key, [&](Node *node) {
                   return IsA(node, Var)
                              ? pg::ColumnType::of(node).var(
                                    1, get_attnum(partition,
                                                  get_attname(source.table, castNode(Var, node)->varattno, false)))
                              : nullptr;
               });
               return key && predicate_refuted_by(bounds, compiled.horizon->scale().conditions(own, {cut}), false);
           });
}

Timeline::Timeline(const Compiled &compiled, Rollup &rollup, plan::Cut from, plan::Cut to, MemoryContext pool)
    : first_change(to), first_known(from), compiled_(compiled), rollup_(rollup), scale_(compiled.horizon->scale()),
      from_(from), to_(to), pool_(pool), boundary_(*compiled.horizon, compiled.circuit().division.floor),
      last_cut_(from) {
    for (const plan::Source &source : compiled.circuit().sources) {
        keys_.push_back(captured_key(compiled.circuit(), source));
        excluded.push_back(nullptr);
    }
}

plan::Cut Timeline::kept(const plan::Cut &cut) const {
    return pg::in_context(context_, [&] { return scale_.copy(cut); });
}

void Timeline::widen(plan::Range &range, const plan::Cut &from, const plan::Cut &to) const {
    if (!range.to || scale_.is_before(from, range.from))
        range.from = kept(from);
    if (!range.to || scale_.is_before(*range.to, to))
        range.to = kept(to);
}

plan::Cut Timeline::cut_at(TimestampTz time) {
    plan::Cut cut = moves() ? scale_.least(scale_.greatest(boundary_.at(time), from_), to_) : from_;
    if (scale_.is_before(cut, last_cut_) || scale_.is_before(last_cut_, cut))
        last_cut_ = kept(cut);
    return last_cut_;
}

void Timeline::lose(const plan::Cut &below, bool is_certain) {
    first_change = from_;
    first_known = scale_.greatest(first_known, below);
    has_lost_changes |= is_certain;
}

void Timeline::note_departures(const Partitions &before) {
    for (const Partition &old : before)
        if (std::ranges::count(compiled_.partitions, old.table, &Partition::table) == 0) {
            std::optional<Departure> departure = find_departure(rollup_.table, old.table);
            if (!departure)
                lose(to_, false);
            else if (departure->feeds_live_rows)
                first_change = from_;
        }
}

pg::Vector<Timeline::Part> Timeline::parts_since(const State &state, const core::Frontier &cursor,
                                                 const core::Frontier &frontier) {
    bool are_same = compiled_.has_partitions_of(state);
    Partitions before = are_same ? compiled_.partitions : stored_partitions(state);
    if (!are_same)
        note_departures(before);
    bool is_drained =
        std::ranges::all_of(compiled_.decoded, [&](Oid table) { return feed::is_drained(table, frontier); });
    pg::Vector<Part> parts;
    for (const Partition &partition : compiled_.partitions) {
        auto source = static_cast<int>(partition.source);
        const Partition *old = find_partition(before, partition);
        core::Frontier since = cursor;
        if (old == nullptr) {
            // Its first rows count as on time. It has been captured from its start only if it had a sibling that was.
            first_change = from_;
            since = feed::find_cleaned_through(partition.table).value_or(cursor);
            since = cursor.includes(since) ? cursor : since;
            if (moves() && state.fingerprint == compiled_.fingerprint &&
                std::ranges::count(before, partition.source, &Partition::source) == 0)
                widen(doubt_, from_, to_);
        }
        if (partition.capture == 0 || (old && old->capture != partition.capture)) {
            // For another query it only means that other columns are read.
            lose(to_, state.fingerprint == 0 || state.fingerprint == compiled_.fingerprint);
        } else if ((moves() || keys_[source]) && !(is_drained && feed::is_quiet_since(partition.table, since)) &&
                   pg::attempt_on_data([&] {
                       parts.push_back({source, partition.table, {partition.table, since, frontier}, old == nullptr});
                   })) {
            lose(to_, true);
        }
    }
    return parts;
}

Node *Timeline::key_from_upstream(int source) const {
    const plan::Source &read = compiled_.circuit().sources[source];
    const Horizon *theirs = compiled_.upstream.contains(read.table) ? compile_lazily(read.table).horizon : nullptr;
    if (!theirs || !keys_[source] || !IsA(theirs->key, Var))
        return nullptr;
    int column =
        bms_member_index(read.columns, pg::live_columns(read.table)[castNode(Var, theirs->key)->varattno - 1]->attnum) +
        1;
    auto is_other = [&](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varattno != column; };
    return pg::any_node(keys_[source], is_other) || !plan::rising_column(eval_const_expressions(nullptr, keys_[source]))
               ? nullptr
               : pg::rewrite(keys_[source],
                             [](Node *node) { return IsA(node, Var) ? pg::ColumnType::of(node).var(1, 1) : nullptr; });
}

/// A rollup has kept out what is late for us too, if all through the period its live rows were live here.
bool Timeline::is_trusted(int source, feed::Period committed) const {
    Node *key = key_from_upstream(source);
    if (key == nullptr)
        return false;
    const Compiled &upstream = compile_lazily(compiled_.circuit().sources[source].table);
    constexpr int samples = 500;
    pg::Vector<std::pair<TimestampTz, plan::Cut> *> theirs;
    run_as_table(upstream.definition, [&] {
        Boundary boundary(*upstream.horizon);
        for (int i = 0; i <= samples; i++) {
            TimestampTz time = committed.earliest + (committed.latest - committed.earliest) / samples * i;
            theirs.push_back(pg::make<std::pair<TimestampTz, plan::Cut>>(time, boundary.at(time)));
        }
    });
    pg::Formula key_of(key, std::array{upstream.horizon->scale().type()});
    return std::ranges::none_of(theirs, [&](const auto *sample) {
        pg::NullableValue first_live = key_of(sample->second.value.value_or(0));
        return !first_live || scale_.is_below(*first_live, boundary_.at(sample->first));
    });
}

/// A correction upstream would not reach the rows that are freezing here.
void Timeline::inherit_doubts() {
    for (int source = 0; source < keys_.size(); source++) {
        Oid table = compiled_.circuit().sources[source].table;
        StoredRange theirs = compiled_.upstream.contains(table) ? get_rollup(table).doubt : StoredRange();
        if (theirs.is_empty())
            continue;
        plan::Cut from = from_, to = to_;
        if (Node *key = key_from_upstream(source)) {
            plan::Scale scale = compile_lazily(table).horizon->scale();
            pg::Formula key_of(key, std::array{scale.type()});
            if (pg::NullableValue first = theirs.from.in(scale).value)
                from = kept(scale_.greatest(from, {key_of(*first)}));
            to = kept(scale_.least(to, {key_of(theirs.to.in(scale).value.value_or(0)), true}));
        }
        if (scale_.is_before(from, to))
            widen(doubt_, from, to);
    }
}

void Timeline::count_late(Datum key, int weight) {
    widen(weight > 0 ? inserted_ : deleted_, {key}, {key, true});
    (weight > 0 ? rollup_.late_inserts : rollup_.late_deletes)++;
}

void Timeline::count_arrivals(const State &state) {
    Partitions before = compiled_.has_partitions_of(state) ? compiled_.partitions : stored_partitions(state);
    for (const Partition &partition :
         state.fingerprint == compiled_.fingerprint ? compiled_.partitions : Partitions()) {
        const plan::Source &source = compiled_.circuit().sources[static_cast<int>(partition.source)];
        Node *key = find_partition(before, partition) ? nullptr : keys_[static_cast<int>(partition.source)];
        std::optional<pg::Vector<int>> columns = key ? plan::columns_in(source, partition.table) : std::nullopt;
        if (!columns)
            continue;
        Query *rows = engine::table_query(partition.table, columns->span());
        key = plan::substitute(key, pg::outputs_of(rows));
        rows->jointree->quals = pg::all_of(scale_.conditions(key, {{}, from_}));
        rows->targetList = NIL;
        pg::add_output(rows, key);
        pg::attempt_on_data(
            [&] { engine::run_whole(rows, false, [&](engine::Row row) { count_late(row.values[0], 1); }); });
    }
}

void Timeline::exclude(int source, engine::Row row, int weight, const plan::Cut &below) {
    engine::Delta *delta = excluded[source];
    int width = delta->shape().size() - 2;
    engine::RowBuffer marked(width + 2);
    row.copy_to(marked.values, marked.nulls, width);
    marked.set(width, below.value.value_or(0));
    marked.set(width + 1, BoolGetDatum(below.is_past));
    delta->add(marked, weight);
}

void Timeline::take(int source, engine::Row row, int weight, pg::NullableValue key, const Commit &commit) {
    if (keys_[source] == nullptr)
        return exclude(source, row, weight, commit.earliest);
    if (!key || !scale_.is_below(*key, to_))
        return;
    if (!scale_.is_below(*key, commit.latest)) {
        first_change = scale_.is_below(*key, first_change) ? kept({key}) : first_change;
        return;
    }
    bool is_freezing = !scale_.is_below(*key, from_);
    if (!scale_.is_below(*key, commit.earliest))
        widen(doubt_, {key}, {key, true});
    else if (is_freezing || !commit.is_counted)
        count_late(*key, weight);
    if (is_freezing)
        exclude(source, row, weight, {key, true});
}

void Timeline::read_part(const Part &part, const feed::Dates &dates) {
    const plan::Source &source = compiled_.circuit().sources[part.source];
    bool is_derived = compiled_.upstream.contains(source.table);
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(source.table);
    columns.keep_if([&](Form_pg_attribute column) { return bms_is_member(column->attnum, source.columns); });
    for (int i = 0; int number : plan::columns_in(source, part.table).value_or(pg::Vector<int>()))
        columns[i++]->attnum = static_cast<AttrNumber>(number);
    pg::Formula key_of(keys_[part.source] ? keys_[part.source] : pg::bool_const(true), captured_types(source).span());

    feed::Period judged;
    bool trusts = false;
    MemoryContext scratch = pg::make_context("trickle batch");
    auto read_one = [&](const feed::SegmentScan &batch) {
        feed::Period committed = dates.of(batch, is_derived);
        period.add(committed);
        Commit commit = {cut_at(committed.earliest), cut_at(committed.latest),
                         part.is_new || (rollup_.examined && rollup_.examined->covers(batch.xid(), batch.flush()))};
        if (scale_.is_before(commit.earliest, commit.latest)) {
            if (judged.earliest != committed.earliest || judged.latest != committed.latest)
                trusts = is_trusted(part.source, judged = committed);
            commit.latest = trusts ? commit.earliest : commit.latest;
        }
        if (scale_.is_before(commit.earliest, commit.latest) &&
            committed.latest - committed.earliest > max_upstream_period)
            widen(doubt_, commit.earliest, commit.latest);
        if (batch.is_empty())
            return;
        if (keys_[part.source] == nullptr) {
            first_change = scale_.least(first_change, commit.earliest);
            if (!scale_.is_before(from_, commit.earliest))
                return;
            if (steps.empty() || steps.back().value != commit.earliest.value ||
                steps.back().is_past != commit.earliest.is_past)
                pg::in_context(context_, [&] { steps.push_back(commit.earliest); });
        }
        auto add = [&](engine::Row row, int weight) {
            take(part.source, row, weight, key_of(row.values, row.nulls), commit);
        };
        auto pass_on = [](void *to, const Datum *values, const bool *nulls, int weight) {
            (*static_cast<decltype(add) *>(to))({values, nulls}, weight);
        };
        // What cannot be told as rows, such as a TRUNCATE, counts from its cut on, and cannot be undone.
        if (feed::read_batch(batch.batch(), columns.span(), pass_on, &add) && moves() &&
            !is_wholly_below(compiled_, part.table, from_)) {
            first_change = scale_.least(first_change, commit.earliest);
            first_known = scale_.greatest(first_known, commit.latest);
            has_lost_changes = true;
        }
    };
    part.reader.each([&](const feed::SegmentScan &batch) {
        pg::in_context(scratch, [&] { read_one(batch); });
        MemoryContextReset(scratch);
    });
    MemoryContextDelete(scratch);
}

void Timeline::read(const State &state, const core::Frontier &frontier) {
    if (moves())
        inherit_doubts();
    // The query is another since some time that is known only if the rows were settled just before.
    if (state.fingerprint != compiled_.fingerprint && !find_departure(rollup_.table, rollup_.table))
        lose(to_, false);
    else if (state.fingerprint != compiled_.fingerprint || state.own_file != compiled_.own_file)
        first_change = from_;
    bool has_cursor = state.cursor && frontier.includes(*state.cursor);
    if (!has_cursor)
        lose(to_, false);
    pg::Vector<Part> parts = has_cursor ? parts_since(state, *state.cursor, frontier) : pg::Vector<Part>();
    for (const Part &part : moves() ? parts : pg::Vector<Part>())
        if (!excluded[part.source]) {
            pg::Vector<pg::ColumnType> types = captured_types(compiled_.circuit().sources[part.source]);
            types.append(std::array{scale_.type(), pg::ColumnType{BOOLOID}});
            excluded[part.source] = engine::Delta::create(engine::RowShape(types.span()), pool_);
        }
    feed::Dates dates;
    auto read_all = [&] {
        for (const Part &part : moves() ? parts : pg::Vector<Part>())
            part.reader.each([&](const feed::SegmentScan &batch) { dates.add(batch); });
        dates.finish();
        for (const Part &part : parts)
            read_part(part, dates);
    };
    if (!parts.empty() && pg::attempt_on_data(read_all))
        lose(to_, true);
    for (engine::Delta *delta : excluded)
        if (delta)
            delta->finish();
    if (has_hidden_reads(compiled_.circuit()) && !steps.empty())
        lose(to_, false);

    auto is_before = [&](const plan::Cut &a, const plan::Cut &b) { return scale_.is_before(a, b); };
    std::ranges::sort(steps, is_before);
}

void Timeline::finish() const {
    for (auto [stored, found] : {std::pair(&rollup_.inserted, inserted_), std::pair(&rollup_.deleted, deleted_),
                                 std::pair(&rollup_.doubt, doubt_)})
        if (found.to)
            stored->add(scale_, found);
    for (engine::Delta *delta : excluded)
        if (delta)
            delta->release();
}

} // namespace trickle::table
