#include "relay/schemas/transition.hpp"

#include "relay/control.hpp"

namespace trickle::relay {

using feed::Mark;

namespace {

/// Those in tables that have changed. Any other would only make the change seem earlier than it was.
pg::Vector<Sighting> telling_marks(const Shape &before, const Shape &after, std::span<const Sighting> marks) {
    pg::Vector<Oid> changed;
    for (const Shape *shape : {&before, &after})
        for (const Table &table : marks.empty() ? pg::Vector<Table>() : shape->tables) {
            const Table *old = before.find(table.root), *fresh = after.find(table.root);
            if (!old || !fresh || !is_same_shape({{*old}}, {{*fresh}}))
                changed.append(Shape{{table}}.leaves());
        }
    std::ranges::sort(changed);
    pg::Vector<Sighting> telling;
    for (const Sighting &seen : marks)
        if (seen.mark == Mark::RowsChanged || seen.mark == Mark::ValuesChanged ||
            std::ranges::binary_search(changed, seen.leaf))
            telling.push_back(seen);
    return telling;
}

bool has_same_leaves(const Shape &shape, const Table &table) {
    const Table *same = shape.find(table.root);
    return table.is_gone || (same && std::ranges::equal(Shape{{*same}}.leaves(), Shape{{table}}.leaves()));
}

} // namespace

Transition::Transition(const Shape &before, const Shape &after, std::span<const Sighting> marks,
                       std::span<const Alteration> alterations, bool was_denied)
    : marks_(telling_marks(before, after, marks)), is_change_(!marks_.empty() || !is_same_shape(before, after)) {
    if (!is_change_)
        return;
    if (!marks_.empty())
        begins_at_ = std::ranges::min(marks_, {}, &Sighting::commit_lsn).commit_lsn;
    for (const Table &fresh : after.tables) {
        Table &table = shape_.tables.push_back(fresh);
        table.leaves = fresh.leaves.copy();
        table.columns = fresh.columns.copy();
        if (const Table *old = before.find(table.root))
            compare(*old, table, alterations);
        else
            table.has_other_rows = true;
    }
    for (const Table &old : before.tables)
        if (!old.is_gone && !after.find(old.root)) {
            Table &table = shape_.tables.push_back({old.root, old.name, old.columns, old.key, {}, true});
            for (const Leaf &leaf : old.leaves)
                if (!leaf.is_gone)
                    table.leaves.push_back({leaf.table, leaf.columns, true});
        }

    for (Oid leaf : after.leaves())
        if (!before.table_of(leaf))
            note_arrival(leaf);
    for (Oid leaf : before.leaves())
        if (!after.table_of(leaf))
            note_departure(leaf, was_denied && !after.find(before.table_of(leaf)->root));
}

bool Transition::has_mark(Oid leaf, Mark mark) const {
    return std::ranges::any_of(marks_, [&](const Sighting &seen) { return seen.leaf == leaf && seen.mark == mark; });
}

void Transition::compare(const Table &before, Table &after, std::span<const Alteration> alterations) {
    bool has_other_values = false;
    for (Column &column : after.columns) {
        const Column *old = before.find_column(column.number);
        // To a consumer that goes by names, a column that is dropped and added again has lost its values.
        column.has_other_values = old ? old->plain_type() != column.plain_type() || !old->is_published
                                      : before.find_column(column.name) != nullptr;
        column.is_only_widened = old && old->is_published &&
                                 ((old->type == INT2OID && column.type == INT4OID) ||
                                  ((old->type == INT2OID || old->type == INT4OID) && column.type == INT8OID));
        has_other_values |= column.is_published && (column.has_other_values || (old && old->type != column.type));
    }
    for (const Sighting &seen : marks_) {
        if (seen.mark != Mark::ValuesChanged || !after.find_leaf(seen.leaf))
            continue;
        auto found = std::ranges::find_if(
            alterations, [&](const Alteration &each) { return each.xid == seen.xid && each.table.root == after.root; });
        has_other_values = true;
        after.has_other_rows |= found == alterations.end();
        for (Column &column : found == alterations.end() ? pg::Vector<Column>() : after.columns)
            if (const Column *then = found->table.find_column(column.number); then && then->has_other_values) {
                column.has_other_values = true;
                column.is_only_widened = false;
            }
    }
    auto has_moved_rows = [&](Oid leaf, const Table &other) {
        const Leaf *same = other.find_leaf(leaf);
        return has_mark(leaf, Mark::RowsChanged) || ((!same || same->is_gone) && !has_mark(leaf, Mark::MovedEmpty));
    };
    for (const Leaf &leaf : after.leaves)
        after.has_other_rows |= has_moved_rows(leaf.table, before);
    for (const Leaf &leaf : before.leaves) {
        if (leaf.is_gone || after.find_leaf(leaf.table))
            continue;
        after.has_other_rows |= has_moved_rows(leaf.table, after);
        Leaf &gone = after.leaves.push_back({leaf.table, {}, true});
        for (const Column &column : after.columns) {
            const Column *old = before.find_column(column.number);
            gone.columns.push_back(old ? leaf.columns[static_cast<int>(old - before.columns.begin())]
                                       : AttrNumber{InvalidAttrNumber});
        }
    }
    after.has_only_other_values = has_other_values && !after.has_other_rows;
    after.has_other_rows |= has_other_values;
}

void Transition::note_arrival(Oid leaf) {
    XLogRecPtr first = PG_UINT64_MAX;
    for (const Sighting &seen : marks_)
        if (seen.leaf == leaf)
            first = std::min(first, seen.commit_lsn);
    stays_.push_back({leaf, first == PG_UINT64_MAX ? begins_at_ : first});
}

void Transition::note_departure(Oid leaf, bool is_denied) {
    Stay &stay = stays_.push_back({.leaf = leaf, .through = begins_at_});
    for (const Sighting &seen : marks_)
        if (seen.leaf == leaf && seen.commit_lsn >= stay.through) {
            stay.through = seen.commit_lsn;
            stay.last_xid = seen.xid;
        }
    if (is_denied)
        stay = {.leaf = leaf, .through = InvalidXLogRecPtr};
}

core::TransactionHead Transition::cause() const {
    if (marks_.empty())
        return {0, InvalidXLogRecPtr, GetCurrentTimestamp(), 0};
    Sighting last = std::ranges::max(marks_, {}, &Sighting::commit_lsn);
    return {last.xid, begins_at_, last.time, 0};
}

pg::Vector<core::Xid> Transition::causes() const {
    pg::Vector<core::Xid> xids;
    for (const Sighting &seen : marks_)
        xids.intern(seen.xid);
    return xids;
}

bool Transition::includes(Oid leaf, const core::TransactionHead &transaction) const {
    const Stay *stay = std::ranges::find(stays_, leaf, &Stay::leaf);
    return stay == stays_.end() || transaction.xid == stay->last_xid ||
           (transaction.commit_lsn >= stay->from && transaction.commit_lsn <= stay->through);
}

pg::Vector<Transition> transitions_between(const Shape &before, const Shape &after, std::span<const Sighting> marks,
                                           std::span<const Alteration> alterations, bool was_denied) {
    pg::Vector<Transition> steps;
    auto add = [&](const Shape &from, const Shape &to, std::span<const Sighting> own_marks) {
        if (Transition step(from, to, own_marks, alterations, was_denied); step.is_change())
            steps.push_back(step);
    };
    auto is_in = [](const Shape &shape) { return [&](const Table &table) { return has_same_leaves(shape, table); }; };
    if (marks.empty() || !std::ranges::all_of(before.tables, is_in(after)) ||
        !std::ranges::all_of(after.tables, is_in(before)) ||
        !std::ranges::all_of(alterations, is_in(after), &Alteration::table)) {
        add(before, after, marks);
        return steps;
    }

    pg::Vector<Sighting> sorted;
    sorted.append(marks);
    std::ranges::sort(sorted, {}, &Sighting::commit_lsn);
    pg::Vector<core::Xid> xids;
    for (const Sighting &seen : sorted)
        xids.intern(seen.xid);
    for (Shape from = before; core::Xid xid : xids) {
        Shape to{from.tables.copy()};
        for (const Alteration &alteration : alterations)
            if (alteration.xid == xid)
                *std::ranges::find(to.tables, alteration.table.root, &Table::root) = alteration.table;
        to = xid == xids.back() ? after : present_part(to);
        pg::Vector<Sighting> own = sorted.copy();
        own.keep_if([&](const Sighting &seen) { return seen.xid == xid; });
        add(from, to, own.span());
        from = to;
    }
    return steps;
}

namespace {

struct StoredAlteration {
    Oid stream;
    core::Xid xid;
    Oid relation;
    Shape shape;
};

const ControlTable<StoredAlteration> alterations("alteration", [](StoredAlteration &row, pg::Columns &column) {
    column("stream", row.stream);
    column("xid", row.xid, XID8OID);
    column("relation", row.relation);
    column("shape", row.shape);
});

} // namespace

void record_alterations(const Stream &stream, const pg::Vector<Oid> &relations,
                        const std::optional<pg::Vector<std::string_view>> &refilled) {
    core::Xid xid = U64FromFullTransactionId(GetTopFullTransactionId());
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    for (const Root &root : roots_of(stream))
        if (relations.contains(root.table)) {
            Shape earlier = alterations.find({stream.view, xid, root.table}).value_or(StoredAlteration{}).shape;
            auto is_known = [&](auto name_or_number) {
                const Column *then = earlier.tables.empty() ? nullptr : earlier.tables[0].find_column(name_or_number);
                return then && then->has_other_values;
            };
            // As for each partition but the first.
            if (refilled && !earlier.tables.empty() && std::ranges::all_of(*refilled, is_known))
                continue;
            Shape shape = read_shape({&root, 1}, snapshot);
            for (const Table &table : shape.tables)
                for (Column &column : table.columns)
                    column.has_other_values = (refilled && refilled->contains(column.name)) || is_known(column.number);
            alterations.put({stream.view, xid, root.table, shape});
        }
    UnregisterSnapshot(snapshot);
}

pg::Vector<Alteration> take_alterations(Oid stream, const core::Frontier &frontier) {
    pg::Vector<Alteration> taken;
    for (const StoredAlteration &row : alterations.select({stream}))
        if (frontier.sees(row.xid)) {
            for (const Table &table : row.shape.tables)
                taken.push_back({row.xid, table});
            alterations.remove({stream, row.xid, row.relation});
        }
    return taken;
}

} // namespace trickle::relay
