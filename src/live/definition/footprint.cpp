#include "live/definition/footprint.hpp"

#include "core/hash.hpp"
#include "pg/catalog/catalog.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/dependencies/purity.hpp"
#include "table/definition/definition.hpp"
#include "plan/dependencies/foundations.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "catalog/pg_policy.h"
#include "rewrite/rowsecurity.h"
}

namespace trickle::live {

namespace {

Bitmapset *with_column(Bitmapset *selected, AttrNumber column) {
    return bms_add_member(selected, column - FirstLowInvalidHeapAttributeNumber);
}

/// Those of the range table entry with this index, in a set of selected columns.
Bitmapset *columns_in(const List *expressions, int index) {
    Bitmapset *selected = nullptr;
    pg::each_node(expressions, [&](Node *node, int depth) {
        if (const auto *var = reinterpret_cast<Var *>(node);
            IsA(node, Var) && var->varno == index && std::cmp_equal(var->varlevelsup, depth))
            selected = with_column(selected, var->varattno);
    });
    return selected;
}

class Tracer {
  public:
    explicit Tracer(Oid owner) : owner_(owner) {}

    void add_tree(const void *tree, bool is_named) {
        check_stack_depth();
        if (plan::foundations_of(tree).reads_clock)
            poll("the clock, which a function reads");
        pg::each_node(tree, [&](Node *node, int) {
            if (plan::reads_clock(node))
                poll("the clock");
            if (Oid function = IsA(node, FuncExpr) ? castNode(FuncExpr, node)->funcid : InvalidOid;
                OidIsValid(function) && function < FirstGenbkiObjectId &&
                func_volatile(function) == PROVOLATILE_VOLATILE)
                poll(psprintf("function %s()", get_func_name(function)));
            if (IsA(node, Query))
                for (RangeTblEntry *entry : pg::each<RangeTblEntry>(castNode(Query, node)->rtable))
                    if (entry->rtekind == RTE_RELATION && entry->inFromCl)
                        add_relation(entry->relid, entry->inh,
                                     pg::permission_info(castNode(Query, node), entry)->selectedCols, is_named);
        });
    }

    void add_relation(Oid oid, bool with_children, const Bitmapset *selected, bool is_named) {
        Relation relation = relation_open(oid, AccessShareLock);
        Query *view = relation->rd_rel->relkind == RELKIND_VIEW ? pg::copy(get_view_query(relation)) : nullptr;
        List *policies = NIL;
        footprint.has_row_security |= relation->rd_rel->relrowsecurity;
        for (const RowSecurityPolicy *policy :
             pg::each<RowSecurityPolicy>(relation->rd_rsdesc ? relation->rd_rsdesc->policies : NIL))
            if (policy->polcmd == ACL_SELECT_CHR || policy->polcmd == '*')
                policies = lappend(policies, pg::copy(policy->qual));
        relation_close(relation, NoLock);

        footprint.relations.intern(oid);
        if (view == nullptr)
            add_table(oid, with_children, bms_union(selected, columns_in(policies, 1)), is_named);
        if (!entered_.contains({oid, is_named})) {
            entered_.push_back({oid, is_named});
            add_tree(view, is_named);
            add_tree(policies, false);
        }
    }

    Footprint footprint;

  private:
    struct Entered {
        Oid relation;
        bool is_named;
        bool operator==(const Entered &) const = default;
    };

    void poll(const char *cause) { footprint.polled_for = footprint.polled_for ? footprint.polled_for : cause; }

    void add_table(Oid table, bool with_children, const Bitmapset *selected, bool is_named) {
        for (Oid member : pg::oids(with_children ? find_all_inheritors(table, AccessShareLock, nullptr) : NIL))
            footprint.relations.intern(member);
        for (Oid member : plan::tables_of(table, with_children))
            if (const char *obstacle = plan::capture_obstacle(member))
                return poll(obstacle);
        if (!table::find_definition(table) && pg_class_aclcheck(table, owner_, ACL_TRIGGER) != ACLCHECK_OK) {
            footprint.forbidden = is_named ? table : footprint.forbidden;
            return poll(psprintf("table \"%s\", on which its owner lacks TRIGGER", get_rel_name(table)));
        }
        for (Oid member : is_named ? pg::Vector<Oid>() : plan::tables_of(table, with_children))
            footprint.guards.intern(member);
        if (std::optional<Bitmapset *> columns = plan::stored_columns(table, selected))
            plan::add_source(footprint.sources, {table, with_children, *columns});
        else
            poll(psprintf("a system column of table \"%s\"", get_rel_name(table)));
    }

    Oid owner_;
    /// Those whose views and policies have been followed. Policies can refer to each other's tables.
    pg::Vector<Entered> entered_;
};

} // namespace

Footprint footprint_of(const Definition &definition, std::span<const Oid> found_tables) {
    Tracer tracer(definition.owner);
    tracer.add_tree(definition.query, true);
    for (Oid table : found_tables)
        if (pg::exists(table))
            tracer.add_relation(table, true, with_column(nullptr, InvalidAttrNumber), false);
    for (plan::Source &source : tracer.footprint.sources)
        source.tables = plan::tables_of(source.table, source.with_children);
    if (!tracer.footprint.has_row_security)
        tracer.footprint.guards = {};
    return tracer.footprint;
}

uint64 access_to(std::span<const Oid> found_tables) {
    core::Digest digest;
    // Any GRANT, REVOKE or change of policy writes a new version of one of these rows.
    auto add_version = [&](HeapTuple row) { digest.add(HeapTupleHeaderGetRawXmin(row->t_data)); };
    for (Oid table : found_tables) {
        pg::each_system_row(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, table, nullptr, add_version);
        pg::each_system_row(AttributeRelationId, AttributeRelidNumIndexId, Anum_pg_attribute_attrelid, table, nullptr,
                            add_version);
        pg::each_system_row(PolicyRelationId, PolicyPolrelidPolnameIndexId, Anum_pg_policy_polrelid, table, nullptr,
                            add_version);
    }
    return digest.value();
}

std::optional<Bitmapset *> columns_read(Query *owner, int index, const List *policies) {
    RangeTblEntry *entry = rt_fetch(index, owner->rtable);
    return plan::stored_columns(
        entry->relid, bms_union(pg::permission_info(owner, entry)->selectedCols, columns_in(policies, index)));
}

} // namespace trickle::live
