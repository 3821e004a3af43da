#include "plan/fold.hpp"

#include "plan/block.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::plan {

namespace {

struct Method {
    Accumulation kind;
    bool is_average = false;
};

std::optional<Method> sum_method(Oid function) {
    switch (function) {
    case F_COUNT_:
    case F_COUNT_ANY:
        return Method{Accumulation::Count};
    case F_SUM_INT2:
    case F_SUM_INT4:
    case F_SUM_INT8:
    case F_SUM_MONEY:
        return Method{Accumulation::IntegerSum};
    case F_AVG_INT2:
    case F_AVG_INT4:
    case F_AVG_INT8:
        return Method{Accumulation::IntegerSum, true};
    case F_SUM_NUMERIC:
    case F_AVG_NUMERIC:
        return Method{Accumulation::NumericSum, function == F_AVG_NUMERIC};
    case F_SUM_FLOAT4:
    case F_SUM_FLOAT8:
        return Method{Accumulation::FloatSum};
    case F_AVG_FLOAT4:
    case F_AVG_FLOAT8:
        return Method{Accumulation::FloatSum, true};
    case F_SUM_INTERVAL:
    case F_AVG_INTERVAL:
        return Method{Accumulation::IntervalSum, function == F_AVG_INTERVAL};
    default:
        return std::nullopt;
    }
}

/// An aggregate with a sort operator promises to return the first value in that order.
std::optional<Method> extreme_method(const Aggref *aggregate) {
    Oid order = GetSysCacheOid1(AGGFNOID, Anum_pg_aggregate_aggsortop, ObjectIdGetDatum(aggregate->aggfnoid));
    if (!OidIsValid(order) || getBaseType(linitial_oid(aggregate->aggargtypes)) != getBaseType(aggregate->aggtype))
        return std::nullopt;
    const TypeCacheEntry *type = lookup_type_cache(aggregate->aggtype, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
    if (order != type->lt_opr && order != type->gt_opr)
        return std::nullopt;
    return Method{order == type->lt_opr ? Accumulation::Min : Accumulation::Max};
}

/// Whether equal values of the type are always the same bytes. 1.0 and 1.00 are not.
bool equal_means_identical(pg::ColumnType column) {
    // char(n) claims so, but only a fixed length pads all its values alike.
    if (getBaseType(column.type) == BPCHAROID && column.typmod < 0)
        return false;
    const TypeCacheEntry *type = lookup_type_cache(column.type, TYPECACHE_BTREE_OPFAMILY);
    Oid check = OidIsValid(type->btree_opf)
                    ? get_opfamily_proc(type->btree_opf, type->btree_opintype, type->btree_opintype, BTEQUALIMAGE_PROC)
                    : InvalidOid;
    if (!OidIsValid(check) || (type_is_collatable(column.type) && !OidIsValid(column.collation)))
        return false;
    return DatumGetBool(OidFunctionCall1Coll(check, column.collation, ObjectIdGetDatum(type->btree_opintype)));
}

Node *only_when(Node *condition, Node *value) {
    CaseWhen *arm = makeNode(CaseWhen);
    arm->expr = pg::expr(condition);
    arm->result = pg::expr(value);
    arm->location = -1;
    CaseExpr *choice = makeNode(CaseExpr);
    choice->casetype = exprType(value);
    choice->casecollid = exprCollation(value);
    choice->args = list_make1(arm);
    choice->defresult = pg::expr(pg::ColumnType::of(value).null());
    choice->location = -1;
    return pg::node(choice);
}

Node *argument_of(const Aggref *aggregate, Accumulation kind) {
    Node *value = aggregate->args ? pg::node(linitial_node(TargetEntry, aggregate->args)->expr) : nullptr;
    if (kind == Accumulation::Count)
        value = value ? only_when(pg::null_test(value, IS_NOT_NULL), makeBoolConst(true, false))
                      : makeBoolConst(true, false);
    else if (aggregate->aggfnoid == F_AVG_FLOAT4)
        value = pg::call(F_FLOAT8_FLOAT4, FLOAT8OID, list_make1(value));
    return aggregate->aggfilter ? only_when(pg::node(aggregate->aggfilter), value) : value;
}

} // namespace

FoldBuilder::FoldBuilder() : stage_(pg::make<Stage>(Stage::Kind::Fold)) {}

void FoldBuilder::add_key(Node *expression, SortGroupClause *clause) {
    arguments_ = lappend(arguments_, expression);
    stage_->fold.keys.push_back(clause);
    stage_->fold.columns.push_back({-1});
    stage_->columns.push_back(pg::ColumnType::of(expression));
    stage_->names.push_back(psprintf("key%d", list_length(arguments_)));
}

void FoldBuilder::close_keys() {
    Fold &fold = stage_->fold;
    if (!fold.accumulators.empty())
        return;
    add_accumulator(Accumulation::Count, makeBoolConst(true, false), InvalidOid);
    for (int key = 0; key < fold.keys.size(); key++)
        if (!equal_means_identical(stage_->columns[key]))
            fold.columns[key].accumulator = fold.accumulators.intern({Accumulation::Sample, key, InvalidOid});
}

int FoldBuilder::add_accumulator(Accumulation kind, Node *argument, Oid collation) {
    std::span<Node *> known = pg::each<Node>(arguments_);
    auto index =
        std::find_if(known.begin(), known.end(), [&](Node *other) { return equal(other, argument); }) - known.begin();
    if (index == list_length(arguments_))
        arguments_ = lappend(arguments_, argument);
    return stage_->fold.accumulators.intern({kind, static_cast<int>(index), collation});
}

Node *FoldBuilder::column(FoldColumn column, pg::ColumnType type, const char *name) {
    int index = stage_->fold.columns.intern(column);
    if (index == stage_->columns.size()) {
        stage_->columns.push_back(type);
        stage_->names.push_back(name);
    }
    return stage_->columns[index].var(1, index + 1);
}

Node *FoldBuilder::translate_aggregate(const Aggref *aggregate) {
    const char *name = get_func_name(aggregate->aggfnoid);
    pg::ColumnType type = pg::ColumnType::of(&reinterpret_cast<const Node &>(*aggregate));
    std::optional<Method> method = extreme_method(aggregate);
    if (!method && !aggregate->aggdistinct && !aggregate->aggorder)
        method = sum_method(aggregate->aggfnoid);
    if (!method) {
        const char *form = aggregate->aggdistinct ? "DISTINCT" : aggregate->aggorder ? "ORDER BY" : "";
        obstacle_ = obstacle_ ? obstacle_ : psprintf("aggregate %s(%s)", name, form);
        return type.null();
    }
    int accumulator = add_accumulator(method->kind, argument_of(aggregate, method->kind), aggregate->inputcollid);
    return column({accumulator, method->is_average}, type, name);
}

Node *FoldBuilder::translate(Node *expression) {
    close_keys();
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        if (IsA(node, Const) || (IsA(node, Var) && castNode(Var, node)->varlevelsup > 0))
            return nullptr;
        for (int key = 0; key < stage_->fold.keys.size(); key++)
            if (equal(node, list_nth(arguments_, key)))
                return stage_->columns[key].var(1, key + 1);
        if (IsA(node, Aggref))
            return translate_aggregate(castNode(Aggref, node));
        // Not grouped, so it depends on a primary key that is.
        if (IsA(node, Var))
            return column({add_accumulator(Accumulation::Sample, node, InvalidOid)}, pg::ColumnType::of(node), "value");
        return nullptr;
    });
}

const char *FoldBuilder::obstacle() const {
    if (obstacle_ == nullptr && !can_store(stage_->columns.span()))
        return "grouping by a value that no table can hold";
    return obstacle_;
}

Stage *FoldBuilder::finish(const Linear &input) {
    stage_->input = input;
    return stage_;
}

Stage *distinct_stage(const Linear &input, List *clauses) {
    FoldBuilder builder;
    pg::Vector<pg::ColumnType> types = pg::types_of(input[0].outputs);
    for (int i = 0; i < list_length(clauses); i++) {
        // Arms of a UNION may differ in length.
        for (const Block &block : input)
            if (exprTypmod(static_cast<Node *>(list_nth(block.outputs, i))) != types[i].typmod)
                types[i].typmod = -1;
        builder.add_key(types[i].var(1, i + 1), list_nth_node(SortGroupClause, clauses, i));
    }
    builder.translate(nullptr);
    if (builder.obstacle())
        return nullptr;
    Linear with_arguments;
    for (Block block : input) {
        List *outputs = block.outputs;
        block.outputs = pg::rewrite(builder.arguments(), [&](Node *node) {
            return IsA(node, Var) ? static_cast<Node *>(list_nth(outputs, castNode(Var, node)->varattno - 1)) : nullptr;
        });
        with_arguments.push_back(block);
    }
    return builder.finish(with_arguments);
}

} // namespace trickle::plan
