#include "live/definition/one_row.hpp"

#include "plan/dependencies/relations.hpp"

namespace trickle::live {

namespace {

bool has_limit_of_one(const Query *query) {
    Node *limit = query->limitCount && query->limitOption == LIMIT_OPTION_COUNT ? query->limitCount : nullptr;
    while (limit && IsA(limit, FuncExpr) && castNode(FuncExpr, limit)->funcid == F_INT8_INT4)
        limit = pg::nth(castNode(FuncExpr, limit)->args, 0);
    return limit && IsA(limit, Const) && !castNode(Const, limit)->constisnull && castNode(Const, limit)->constbyval &&
           castNode(Const, limit)->constvalue == 1;
}

/// An entry of the range table is *fixed* if all rows of the join have one and the same row of it.
class RowProof {
  public:
    /// `pinned` are the query's own columns that an outer query holds to one value.
    RowProof(Query *query, const Bitmapset *pinned) : query_(query) {
        gather(pg::node(query->jointree));
        for (int column : pg::members(pinned))
            pinned_.push_back(
                pg::expand_group_references(query, pg::node(get_tle_by_resno(query->targetList, column)->expr)));
    }

    bool holds();

  private:
    struct Equality {
        Node *operand, *value;
        /// For one of an outer join: it holds only for these entries, where they are not null.
        const Bitmapset *only_for;
    };

    Bitmapset *gather(Node *part);
    void add_equalities(Node *condition, const Bitmapset *only_for);
    bool is_constant(Node *expression) const;
    bool is_pinned(Node *expression) const;
    bool is_fixed(int index) const;

    Query *query_;
    pg::Vector<int> entries_;
    pg::Vector<Equality> equalities_;
    pg::Vector<Node *> pinned_;
    Bitmapset *fixed_ = nullptr;
    bool has_full_join_ = false;
};

bool is_single(Query *query, const Bitmapset *pinned) {
    check_stack_depth();
    return has_limit_of_one(query) ||
           (!query->setOperations && !query->hasTargetSRFs && !query->groupingSets && RowProof(query, pinned).holds());
}

void RowProof::add_equalities(Node *condition, const Bitmapset *only_for) {
    check_stack_depth();
    if (condition && is_andclause(condition))
        for (Node *part : pg::each<Node>(castNode(BoolExpr, condition)->args))
            add_equalities(part, only_for);
    else if (const auto *test = reinterpret_cast<OpExpr *>(condition);
             is_opclause(condition) && list_length(test->args) == 2 && get_mergejoin_opfamilies(test->opno))
        for (int side : {0, 1})
            equalities_.push_back({pg::nth(test->args, side), pg::nth(test->args, 1 - side), only_for});
}

/// Returns the entries of that part of the join tree.
Bitmapset *RowProof::gather(Node *part) {
    check_stack_depth();
    if (IsA(part, RangeTblRef))
        return bms_make_singleton(entries_.push_back(castNode(RangeTblRef, part)->rtindex));
    Bitmapset *all = nullptr;
    if (IsA(part, FromExpr)) {
        for (Node *item : pg::each<Node>(castNode(FromExpr, part)->fromlist))
            all = bms_union(all, gather(item));
        return add_equalities(castNode(FromExpr, part)->quals, nullptr), all;
    }
    const JoinExpr *join = castNode(JoinExpr, part);
    Bitmapset *left = gather(join->larg), *right = gather(join->rarg);
    has_full_join_ |= join->jointype == JOIN_FULL;
    add_equalities(join->quals, join->jointype == JOIN_LEFT ? right : join->jointype == JOIN_RIGHT ? left : nullptr);
    return bms_union(left, right);
}

bool RowProof::is_constant(Node *expression) const {
    return !pg::any_node(expression, [&](Node *node, int depth) {
        const auto *var = reinterpret_cast<Var *>(node);
        return IsA(node, Var) && std::cmp_equal(var->varlevelsup, depth) && !bms_is_member(var->varno, fixed_);
    });
}

bool RowProof::is_pinned(Node *expression) const {
    expression = pg::strip_relabels(expression);
    const auto *var = reinterpret_cast<Var *>(expression);
    auto is_it = [&](Node *other) {
        const auto *column = reinterpret_cast<Var *>(other = pg::strip_relabels(other));
        return IsA(expression, Var) && IsA(other, Var)
                   ? std::tie(var->varno, var->varattno, var->varlevelsup) ==
                         std::tie(column->varno, column->varattno, column->varlevelsup)
                   : equal(expression, other);
    };
    return is_constant(expression) || std::ranges::any_of(pinned_, is_it) ||
           std::ranges::any_of(equalities_, [&](const Equality &each) {
               return is_it(each.operand) && is_constant(each.value) &&
                      (!each.only_for || (IsA(expression, Var) && bms_is_member(var->varno, each.only_for)));
           });
}

bool RowProof::is_fixed(int index) const {
    RangeTblEntry *entry = rt_fetch(index, query_->rtable);
    Bitmapset *columns = nullptr;
    for (int column = 1; column <= list_length(entry->eref->colnames); column++)
        if (is_pinned(pg::node(makeVar(index, static_cast<AttrNumber>(column), InvalidOid, -1, InvalidOid, 0))))
            columns = bms_add_member(columns, column);
    if (entry->rtekind == RTE_SUBQUERY)
        return (!entry->lateral || is_constant(pg::node(entry->subquery))) && is_single(entry->subquery, columns);
    if (entry->rtekind == RTE_FUNCTION)
        return is_constant(pg::node(entry->functions)) && !expression_returns_set(pg::node(entry->functions));
    bool is_unique = false;
    if (entry->rtekind == RTE_RELATION && (entry->relkind == RELKIND_PARTITIONED_TABLE || !plan::reads_children(entry)))
        plan::each_whole_index(entry->relid, [&](Relation, Relation found) {
            std::span key(found->rd_index->indkey.values, found->rd_index->indnkeyatts);
            is_unique |= found->rd_index->indisunique && std::ranges::all_of(key, [&](int column) {
                             return column > 0 && bms_is_member(column, columns);
                         });
        });
    return is_unique;
}

bool RowProof::holds() {
    for (bool has_news = !has_full_join_; std::exchange(has_news, false);)
        for (int index : entries_)
            if (!bms_is_member(index, fixed_) && is_fixed(index)) {
                fixed_ = bms_add_member(fixed_, index);
                has_news = true;
            }
    if (!query_->hasAggs && !query_->groupClause && !query_->havingQual)
        return bms_num_members(fixed_) == entries_.size();
    return std::ranges::all_of(pg::each<SortGroupClause>(query_->groupClause), [&](SortGroupClause *clause) {
        return is_pinned(pg::expand_group_references(query_, get_sortgroupclause_expr(clause, query_->targetList)));
    });
}

} // namespace

bool gives_one_row(Query *query) {
    return is_single(query, nullptr);
}

} // namespace trickle::live
