#include "plan/stages/window.hpp"

#include "plan/rewrites/keys.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/running.hpp"

namespace trickle::plan {

namespace {

/// Room is left for a key that breaks ties.
constexpr int max_order_columns = INDEX_MAX_KEYS / 2;

bool add_offset(const WindowFunc *function, bool is_lag, Window &window) {
    std::optional<int64> offset =
        list_length(function->args) > 1 ? constant_integer(pg::nth(function->args, 1)) : std::optional<int64>(1);
    if (offset) {
        Reach &reach = (*offset >= 0) == is_lag ? window.before : window.after;
        reach.rows = std::max(reach.rows, std::abs(*offset));
    }
    return offset.has_value();
}

/// Months and days differ in length, so a later row's frame can start a little earlier, and the server's frames never
/// move back. A reach in both directions that allows for that takes in all the rows that matter.
bool add_interval(const Interval &offset, Reach::Range range, Oid type, Reach &reach, Window &window) {
    constexpr int longest_month = 31, uneven_days = 5, most = 1'000'000;
    if (offset.month < 0 || offset.day < 0 || offset.time < 0 || offset.month > most || offset.day > most)
        return false;
    Interval slack = {.day = offset.month > 0 ? uneven_days : 0};
    if (type == TIMESTAMPTZOID && offset.day > 0)
        slack.time = USECS_PER_DAY + USECS_PER_HOUR;
    auto add = [&](Reach &to, Interval value) {
        to.ranges.push_back({range.in_range, IntervalPGetDatum(pg::make<Interval>(value))});
    };
    add(reach, {offset.time,
                offset.day + offset.month * longest_month + (slack.day > 0 || slack.time > 0 ? slack.day + 1 : 0), 0});
    for (Reach *side : {&window.before, &window.after})
        if (slack.day > 0 || slack.time > 0)
            add(*side, slack);
    return true;
}

/// Widens the reach by one end of a frame.
bool add_bound(const WindowClause *clause, Node *offset, Oid in_range, Oid order_type, Reach &reach, Window &window) {
    if (clause->frameOptions & FRAMEOPTION_RANGE) {
        const Const *value = constant(offset);
        if (value && value->consttype == INTERVALOID)
            return add_interval(*DatumGetIntervalP(value->constvalue), {in_range}, order_type, reach, window);
        if (value)
            reach.ranges.push_back({in_range, value->constvalue});
        return value != nullptr;
    }
    std::optional<int64> count = constant_integer(offset);
    int64 &most = clause->frameOptions & FRAMEOPTION_ROWS ? reach.rows : reach.groups;
    most = std::max(most, count.value_or(0));
    return count.value_or(-1) >= 0;
}

/// Widens the window's reach by the rows that the call reads. False if there is no bound on those.
bool add_reach(const WindowCall &call, const pg::Vector<pg::ColumnType> &types, Window &window) {
    if (!call.function->winagg) {
        std::string_view name =
            call.function->winfnoid < FirstGenbkiObjectId ? get_func_name(call.function->winfnoid) : "";
        if (name == "lag" || name == "lead")
            return add_offset(call.function, name == "lag", window);
        // The others do not keep to their frames.
        if (!name.ends_with("_value"))
            return false;
    }
    const WindowClause *clause = call.clause;
    int options = clause->frameOptions;
    if (options & FRAMEOPTION_END_UNBOUNDED_FOLLOWING)
        return false;
    if (!(options & FRAMEOPTION_ROWS))
        for (Reach *side : {&window.before, &window.after})
            side->groups = std::max<int64>(side->groups, 0);
    // The last row of such a frame is the same wherever the frame starts.
    if (options & FRAMEOPTION_START_UNBOUNDED_PRECEDING)
        return call.function->winfnoid == F_LAST_VALUE && (options & FRAMEOPTION_END_CURRENT_ROW) &&
               !(options & FRAMEOPTION_EXCLUSION);

    Oid type = clause->orderClause ? getBaseType(types[column_of(linitial(clause->orderClause))].type) : InvalidOid;
    auto add = [&](Node *offset, Oid in_range, bool is_preceding) {
        return offset == nullptr ||
               add_bound(clause, offset, in_range, type, is_preceding ? window.before : window.after, window);
    };
    return add(clause->startOffset, clause->startInRangeFunc, options & FRAMEOPTION_START_OFFSET_PRECEDING) &&
           add(clause->endOffset, clause->endInRangeFunc, options & FRAMEOPTION_END_OFFSET_PRECEDING);
}

/// Adds the clauses to the ordering, but for those on a column that it has already, from its clause `since` on.
void extend(Ordering &ordering, List *clauses, List *columns, int since = 0) {
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(clauses)) {
        int number = castNode(Var, pg::nth(columns, column_of(clause)))->varattno;
        if (std::ranges::none_of(pg::each<SortGroupClause>(list_copy_tail(ordering.clauses, since)),
                                 [&](const SortGroupClause *other) { return column_of(other) == number - 1; }))
            ordering.clauses = lappend(ordering.clauses, pg::clause_for(clause, number));
    }
}

/// The rows with each of their outputs once, in an order that needs no padding. `columns` gets a Var of those for each
/// of the old ones.
Linear packed(const Linear &rows, List *&columns) {
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *seen = NIL, *kept = NIL;
    columns = vars_for(types.span());
    for (char alignment : {TYPALIGN_DOUBLE, TYPALIGN_INT, TYPALIGN_SHORT, TYPALIGN_CHAR})
        for (int i = 0; i < types.size(); i++) {
            const TypeCacheEntry *type = lookup_type_cache(types[i].type, 0);
            if (alignment != (type->typlen < 0 ? TYPALIGN_CHAR : type->typalign))
                continue;
            List *by_block = NIL;
            for (const Block &block : rows)
                by_block = lappend(by_block, list_nth(block.outputs, i));
            int index = pg::intern(seen, pg::node(by_block));
            if (index == list_length(kept))
                kept = lappend(kept, column(types, i));
            pg::each<Node>(columns)[i] = types[i].var(1, index + 1);
        }
    return project(rows, kept);
}

} // namespace

bool is_framed_or_running(const WindowCall &call, const pg::Vector<pg::ColumnType> &types) {
    Window unused = {};
    return can_index(types, list_concat_copy(call.clause->partitionClause, call.clause->orderClause)) &&
           (add_running(call, unused) || add_reach(call, types, unused));
}

bool can_index(const pg::Vector<pg::ColumnType> &types, List *order) {
    return list_length(order) <= max_order_columns &&
           std::ranges::all_of(pg::each<SortGroupClause>(order), [&](const SortGroupClause *clause) {
               const TypeCacheEntry *type =
                   lookup_type_cache(types[column_of(clause)].type, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
               return OidIsValid(clause->sortop) && (clause->sortop == type->lt_opr || clause->sortop == type->gt_opr);
           });
}

Tiebreak Tiebreak::of(const Linear &rows) {
    pg::Vector<pg::ColumnType> types = types_of(rows);
    std::optional<Key> key = infer_key({.kind = Stage::Kind::Linear, .columns = types, .input = rows});
    auto is_sortable = [&](int index) {
        return OidIsValid(lookup_type_cache(types[index].type, TYPECACHE_LT_OPR)->lt_opr);
    };
    // With no column at all there would be nothing to index.
    bool is_usable = key && !key->columns.empty() && key->columns.size() <= max_order_columns &&
                     std::ranges::all_of(key->columns, is_sortable);
    return {is_usable ? std::optional(key->columns) : std::nullopt, types.size()};
}

Node *Tiebreak::hash(const pg::Vector<pg::ColumnType> &types) const {
    Node *whole = row_hash(lcons(pg::bool_const(true), vars_for(types.span().first(width))));
    return pg::call(F_INT8AND, INT8OID, list_make2(whole, pg::int8_const(~Window::copy_mask)));
}

Block make_window_stage(Stage *stage, const Linear &rows, const pg::Vector<WindowCall> &calls,
                        const Tiebreak &tiebreak) {
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *columns = NIL, *ties = NIL, *outputs = vars_for(types.span());
    for (int index : tiebreak.key.value_or(pg::Vector<int>{types.size()}))
        ties = lappend(ties, pg::clause_for(pg::default_clause(tiebreak.key ? types[index].type : INT8OID), index + 1));
    *stage = {.kind = Stage::Kind::Window};
    stage->input = packed(tiebreak.key ? rows : project(rows, lappend(outputs, tiebreak.hash(types))), columns);
    stage->columns = types_of(stage->input);

    Window &window = stage->window;
    window.inputs = stage->columns.size();
    window.numbers_copies = !tiebreak.key;
    extend(stage->ordering, calls[0].clause->partitionClause, columns);
    stage->ordering.keys = list_length(stage->ordering.clauses);
    // A frame needs its ORDER BY even if that repeats the partition's column.
    extend(stage->ordering, calls[0].clause->orderClause, columns, stage->ordering.keys);
    window.peer_columns = list_length(stage->ordering.clauses);
    extend(stage->ordering, ties, columns);

    List *values = NIL;
    for (const WindowCall &call : calls) {
        WindowCall own = {pg::copy(call.clause), castNode(WindowFunc, substitute(pg::node(call.function), columns))};
        pg::each_node(own.function, [&](Node *node, int) {
            if (IsA(node, Var))
                window.arguments = bms_add_member(window.arguments, castNode(Var, node)->varattno - 1);
        });
        window.names.push_back(get_func_name(call.function->winfnoid));
        Node *value = add_running(own, window);
        if (value == nullptr) {
            add_reach(call, types, window);
            own.clause->orderClause =
                list_copy_tail(list_copy_head(stage->ordering.clauses, window.peer_columns), stage->ordering.keys);
            window.framed.push_back({own.clause, own.function});
            stage->columns.push_back(pg::ColumnType::of(pg::node(own.function)));
            value = column(stage->columns, stage->columns.size() - 1);
        }
        values = lappend(values, value);
    }

    int first_running = stage->columns.size();
    auto as_columns = [&](Node *expression) {
        return pg::rewrite(expression, [&](Node *node) -> Node * {
            if (!IsA(node, Var) || castNode(Var, node)->varno == 1)
                return nullptr;
            int skipped = first_running + (castNode(Var, node)->varno == place_input ? window.running.size() : 0);
            return pg::ColumnType::of(node).var(1, skipped + castNode(Var, node)->varattno);
        });
    };
    for (Window::Running &running : window.running) {
        stage->columns.push_back(pg::ColumnType::of(pg::node(running.initial)));
        running.step = as_columns(running.step);
        running.waits_for_peers &= window.peer_columns < list_length(stage->ordering.clauses);
    }
    for (int i = 1; i <= stage->columns.size(); i++)
        stage->names.push_back(psprintf("c%d", i));

    Block block = scan_of(stage);
    block.outputs = list_concat(list_copy_head(columns, types.size()), castNode(List, as_columns(pg::node(values))));
    return block;
}

} // namespace trickle::plan
