// A fact says that a column has one value, or one of a few, in all the rows that reach the result. Facts come from
// conjuncts of WHERE, ON and policies, spread along equalities, and sink into subqueries as far as a filter could. The
// operators are strict, so a fact from above an outer join also holds for its nullable side.
#include "live/definition/occurrences.hpp"

#include "core/hash.hpp"
#include "live/definition/footprint.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/settings.hpp"
#include "live/definition/member_values.hpp"

namespace trickle::live {

namespace {

/// For one place. A column that would make more of them is not pinned.
constexpr int max_routes = 1000;

struct Value {
    /// The hash operator family by which it is compared.
    Oid family;
    pg::Vector<uint32> hashes;
    /// It rests on what a subquery or a function gives now.
    bool is_computed = false;
};

struct Fact {
    int entry;
    AttrNumber column;
    Value value;
};
using Facts = pg::Vector<Fact>;

/// A query, and those around it.
struct Level {
    Query *query;
    const Level *outer;
    Facts facts;
};

/// How a subquery is used.
struct Use {
    bool is_traceable;
    bool is_guard = false;
    List *rivals = NIL;
    bool is_in_sublink = false;

    Use untraceable() const { return {false, is_guard, NIL, is_in_sublink}; }
};

bool is_deterministic(Oid collation) {
    return !OidIsValid(collation) || get_collation_isdeterministic(collation);
}

bool has_only_unions(const Node *operation) {
    check_stack_depth();
    const auto *set = reinterpret_cast<const SetOperationStmt *>(operation);
    return !operation || !IsA(operation, SetOperationStmt) ||
           (set->op == SETOP_UNION && has_only_unions(set->larg) && has_only_unions(set->rarg));
}

/// Whether a row of its result can depend on rows that have another value in the same column.
bool looks_across_rows(const Query *query) {
    return query->limitCount || query->limitOffset || query->hasWindowFuncs || query->hasDistinctOn ||
           query->groupingSets;
}

void gather_conjuncts(Node *condition, pg::Vector<Node *> &conjuncts) {
    check_stack_depth();
    if (condition && (IsA(condition, List) || is_andclause(condition)))
        for (Node *part :
             pg::each<Node>(IsA(condition, List) ? castNode(List, condition) : castNode(BoolExpr, condition)->args))
            gather_conjuncts(part, conjuncts);
    else if (condition)
        conjuncts.push_back(condition);
}

/// Those that hold in every row of this part of the join tree.
void gather(const Query *query, Node *part, pg::Vector<Node *> &conjuncts) {
    check_stack_depth();
    if (IsA(part, RangeTblRef)) {
        gather_conjuncts(pg::node(rt_fetch(castNode(RangeTblRef, part)->rtindex, query->rtable)->securityQuals),
                         conjuncts);
    } else if (IsA(part, FromExpr)) {
        gather_conjuncts(castNode(FromExpr, part)->quals, conjuncts);
        for (Node *item : pg::each<Node>(castNode(FromExpr, part)->fromlist))
            gather(query, item, conjuncts);
    } else if (const JoinExpr *join = castNode(JoinExpr, part); join->jointype != JOIN_FULL) {
        gather_conjuncts(join->jointype == JOIN_INNER ? join->quals : nullptr, conjuncts);
        if (join->jointype != JOIN_RIGHT)
            gather(query, join->larg, conjuncts);
        if (join->jointype != JOIN_LEFT)
            gather(query, join->rarg, conjuncts);
    }
}

/// The column of a table or subquery that an expression is, and the level that has it. Null if it is anything else.
std::pair<const Var *, const Level *> column_in(Node *expression, const Level *level) {
    while (IsA(expression = pg::strip_relabels(expression), Var)) {
        const Var *var = castNode(Var, expression);
        for (Index up = var->varlevelsup; up > 0; up--)
            level = level->outer;
        if (var->varattno <= 0 || !is_deterministic(var->varcollid))
            break;
        const RangeTblEntry *entry = rt_fetch(var->varno, level->query->rtable);
        if (entry->rtekind != RTE_JOIN)
            return {var, level};
        expression = pg::nth(entry->joinaliasvars, var->varattno - 1);
    }
    return {};
}

Oid family_of(const Var *column) {
    TypeCacheEntry *type = lookup_type_cache(column->vartype, TYPECACHE_HASH_OPFAMILY | TYPECACHE_HASH_PROC);
    return OidIsValid(type->hash_proc) ? type->hash_opf : InvalidOid;
}

const Value *known(const Var *column, const Facts &facts) {
    for (const Fact &fact : facts)
        if (fact.entry == column->varno && fact.column == column->varattno)
            return &fact.value;
    return nullptr;
}

class Survey {
  public:
    Survey(const Scope &scope, bool *is_computed) : settings_(scope.settings), is_computed_(is_computed) {}

    /// `outputs` are facts about the query's own columns.
    void visit(Query *query, const Level *outer, const Facts &outputs, Use use) {
        check_stack_depth();
        Level level{query, outer, {}};
        for (const CommonTableExpr *with : pg::each<CommonTableExpr>(query->cteList))
            visit(castNode(Query, with->ctequery), &level, {}, use.untraceable());
        bool is_grouped = query->hasAggs || query->groupClause || query->havingQual;
        if (outer && (looks_across_rows(query) || is_grouped || !has_only_unions(query->setOperations)))
            use.is_traceable = false;
        Facts sinking = looks_across_rows(query) ? Facts() : outputs;

        if (query->setOperations) {
            visit_arms(level, sinking, use);
        } else {
            for (Fact fact : sinking) {
                Node *output = pg::expand_group_references(
                    query, pg::node(get_tle_by_resno(query->targetList, fact.column)->expr));
                learn(level, output, fact.value);
            }
            level.facts = with_conditions(level, pg::node(query->jointree), nullptr);
            visit_part(level, pg::node(query->jointree), use);
        }
        visit_sublinks(level, use);
    }

    pg::Vector<Occurrence> found;

  private:
    /// Returns whether it is news.
    static bool learn(Level &level, Node *expression, Value value) {
        auto [column, origin] = column_in(expression, &level);
        if (origin != &level || known(column, level.facts) || family_of(column) != value.family)
            return false;
        level.facts.push_back({column->varno, column->varattno, value});
        return true;
    }

    /// The value of an operand, if it is one for the whole subscription.
    std::optional<uint32> constant_hash(const OpExpr *test, int side) const {
        auto varies = [](Node *node, int) {
            return IsA(node, Var) || IsA(node, SubLink) || IsA(node, Aggref) || IsA(node, GroupingFunc) ||
                   IsA(node, Param);
        };
        Node *operand = pg::nth(test->args, side);
        Oid functions[2];
        if (pg::any_node(operand, varies) || !get_op_hash_functions(test->opno, &functions[0], &functions[1]))
            return std::nullopt;
        // As in a requery: the scope's values go into the query itself, and a function finds those of the process.
        operand = eval_const_expressions(nullptr, plan::with_custom_settings(operand, settings_.span()));
        pg::Vector<const char *> present;
        for (const char *name : plan::custom_settings_in(operand))
            if (const char *value = GetConfigOption(name, true, false))
                present.push_back(psprintf("%s=%s", name, value));
            else
                return std::nullopt;
        if (plan::mutable_call_in(
                operand = eval_const_expressions(nullptr, plan::with_custom_settings(operand, present.span()))))
            return std::nullopt;
        const auto *value =
            castNode(Const, evaluate_expr(pg::expr(operand), exprType(operand), -1, exprCollation(operand)));
        FmgrInfo function;
        fmgr_info(functions[side], &function);
        // No row equals a null, so any value will do.
        return value->constisnull ? 0 : hash_pinned(&function, value->constvalue);
    }

    /// The level's facts, and what follows in the rows of this part that also meet the condition.
    Facts with_conditions(const Level &given, Node *part, Node *condition) const {
        Level level{given.query, given.outer, given.facts.copy()};
        pg::Vector<Node *> conjuncts;
        gather(level.query, part, conjuncts);
        gather_conjuncts(condition, conjuncts);
        pg::Vector<OpExpr *> equalities;
        for (Node *conjunct : conjuncts)
            if (auto *test = reinterpret_cast<OpExpr *>(conjunct);
                is_opclause(conjunct) && list_length(test->args) == 2 && is_deterministic(test->inputcollid))
                equalities.push_back(test);
        spread(level, equalities);
        for (Node *conjunct : is_computed_ ? conjuncts : pg::Vector<Node *>())
            if (learn_from_membership(level, conjunct))
                spread(level, equalities);
        return level.facts;
    }

    /// Returns whether it is news.
    bool learn_from_membership(Level &level, Node *conjunct) const {
        for (const Membership &membership : memberships_in(conjunct)) {
            auto [column, origin] = column_in(membership.operand, &level);
            Oid family = origin == &level && !known(column, level.facts) ? family_of(column) : InvalidOid;
            if (!OidIsValid(family) || !op_in_opfamily(membership.equality, family) ||
                !op_strict(membership.equality) || !is_deterministic(membership.collation))
                continue;
            if (std::optional<pg::Vector<uint32>> hashes = hashes_of(membership, settings_.span(), max_routes))
                return *is_computed_ = true, learn(level, membership.operand, {family, *hashes, true});
        }
        return false;
    }

    void spread(Level &level, const pg::Vector<OpExpr *> &equalities) const {
        for (bool is_first = true, has_news = true; std::exchange(has_news, false); is_first = false)
            for (const OpExpr *test : equalities)
                for (int side : {0, 1}) {
                    CHECK_FOR_INTERRUPTS();
                    auto [column, origin] = column_in(pg::nth(test->args, side), &level);
                    Oid family = origin == &level && !known(column, level.facts) ? family_of(column) : InvalidOid;
                    if (!OidIsValid(family) || !op_in_opfamily(test->opno, family) || !op_strict(test->opno))
                        continue;
                    auto [other, others_home] = column_in(pg::nth(test->args, 1 - side), &level);
                    // A subquery has to hear of the rows that would add to the values which it has given.
                    if (const Value *value = other ? known(other, others_home->facts) : nullptr)
                        has_news |= value->family == family && (!value->is_computed || others_home == &level) &&
                                    learn(level, pg::nth(test->args, side), *value);
                    else if (std::optional<uint32> hash = is_first ? constant_hash(test, 1 - side) : std::nullopt)
                        has_news |= learn(level, pg::nth(test->args, side), {family, {*hash}});
                }
    }

    void visit_arms(const Level &level, const Facts &outputs, Use use) {
        List *arms = NIL;
        for (RangeTblEntry *entry : pg::each<RangeTblEntry>(level.query->rtable))
            if (entry->rtekind == RTE_SUBQUERY)
                arms = lappend(arms, entry);
        for (RangeTblEntry *arm : pg::each<RangeTblEntry>(arms)) {
            // The server may have a cast to add.
            Facts own = outputs.copy();
            own.keep_if([&](const Fact &fact) {
                auto type_in = [&](const Query *query) {
                    return exprType(pg::node(get_tle_by_resno(query->targetList, fact.column)->expr));
                };
                return type_in(arm->subquery) == type_in(level.query);
            });
            visit(arm->subquery, &level, own,
                  {use.is_traceable, use.is_guard, list_concat(list_delete_ptr(list_copy(arms), arm), use.rivals),
                   use.is_in_sublink});
        }
    }

    void visit_part(const Level &level, Node *part, Use use) {
        check_stack_depth();
        if (IsA(part, FromExpr)) {
            for (Node *item : pg::each<Node>(castNode(FromExpr, part)->fromlist))
                visit_part(level, item, use);
        } else if (const auto *join = reinterpret_cast<JoinExpr *>(part); IsA(part, JoinExpr)) {
            for (auto [side, preserving] : {std::pair(join->larg, JOIN_LEFT), std::pair(join->rarg, JOIN_RIGHT)})
                if (join->jointype == JOIN_INNER || join->jointype == preserving)
                    visit_part(level, side, use);
                else
                    visit_part({level.query, level.outer,
                                with_conditions(level, side, join->jointype == JOIN_FULL ? nullptr : join->quals)},
                               side, use.untraceable());
        } else {
            visit_entry(level, castNode(RangeTblRef, part)->rtindex, use);
        }
    }

    void visit_entry(const Level &level, int index, Use use) {
        RangeTblEntry *entry = rt_fetch(index, level.query->rtable);
        Facts own = level.facts.copy();
        own.keep_if([&](const Fact &fact) { return fact.entry == index; });
        if (entry->rtekind == RTE_SUBQUERY)
            visit(entry->subquery, &level, own, use);
        each_sublink(entry->securityQuals, [&](Query *query) { visit(query, &level, {}, {false, true, NIL, true}); });
        std::optional<Bitmapset *> columns =
            entry->rtekind == RTE_RELATION ? columns_read(level.query, index, entry->securityQuals) : std::nullopt;
        if (!columns)
            return;

        Pattern pattern{entry->relid, entry->inh, *columns, nullptr, use.is_guard, use.is_in_sublink};
        int count = 1;
        std::ranges::sort(own, {}, &Fact::column);
        own.keep_if([&](const Fact &fact) {
            bool is_used = bms_is_member(fact.column, *columns) && count * fact.value.hashes.size() <= max_routes;
            return count *= is_used ? fact.value.hashes.size() : 1, is_used;
        });
        for (const Fact &fact : own)
            pattern.pinned = bms_add_member(pattern.pinned, fact.column);
        for (int combination = 0; combination < count; combination++) {
            uint64 route = pattern.digest();
            for (int rest = combination; const Fact &fact : own) {
                route = core::hash_bytes(core::bytes_of(fact.value.hashes[rest % fact.value.hashes.size()]), route);
                rest /= fact.value.hashes.size();
            }
            found.push_back({pattern, route, level.query, index, use.is_traceable && !entry->tablesample, use.rivals});
        }
    }

    /// Those of the expressions themselves, and not of their subqueries.
    template <class Visit>
    static void each_sublink(const void *expressions, Visit visit) {
        pg::each_node(expressions, [&](Node *node, int depth) {
            if (IsA(node, SubLink) && depth == 0)
                visit(castNode(Query, castNode(SubLink, node)->subselect));
        });
    }

    /// All but those of policies.
    void visit_sublinks(const Level &level, Use use) {
        Query rest = *level.query;
        rest.cteList = rest.rtable = NIL;
        for (const RangeTblEntry *entry : pg::each<RangeTblEntry>(level.query->rtable))
            if (auto *bare = pg::make<RangeTblEntry>(*entry); entry->rtekind != RTE_SUBQUERY) {
                bare->securityQuals = NIL;
                rest.rtable = lappend(rest.rtable, bare);
            }
        pg::each_node(&rest, [&](Node *node, int depth) {
            if (IsA(node, SubLink) && depth == 1)
                visit(castNode(Query, castNode(SubLink, node)->subselect), &level, {},
                      {false, use.is_guard, NIL, true});
        });
    }

    pg::Vector<const char *> settings_;
    bool *is_computed_;
};

} // namespace

uint64 Pattern::digest() const {
    core::Digest digest;
    for (uint64 part : std::initializer_list<uint64>{table, with_children, is_guard, may_choose_routes})
        digest.add(part);
    for (int column : pg::members(columns))
        digest.add(bms_is_member(column, pinned) ? -column : column);
    return digest.value();
}

uint32 hash_pinned(FmgrInfo *function, Datum value) {
    return DatumGetUInt32(FunctionCall1Coll(function, C_COLLATION_OID, value));
}

pg::Vector<Occurrence> occurrences_in(Query *bound, const Scope &scope, bool *is_computed) {
    Survey survey(scope, is_computed);
    survey.visit(bound, nullptr, {}, {true});
    return survey.found;
}

} // namespace trickle::live
