#include "pg/trees/reanalysis.hpp"

#include "pg/session/roles.hpp"
#include "pg/trees/queries.hpp"

extern "C" {
#include "parser/analyze.h"
}

namespace trickle::pg {

namespace {

/// Whatever the session's settings, its constants read back as they are.
const char *exact_text(const Query *query) {
    const char *text = nullptr;
    run_as(GetUserId(), [&] {
        set_locally("search_path", "pg_catalog");
        set_locally("extra_float_digits", "3");
        set_locally("DateStyle", "ISO");
        set_locally("IntervalStyle", "iso_8601");
        text = query_text(query);
    });
    return text;
}

template <class Visit>
void each_entry(const Query *query, Visit visit) {
    each_node(query, [&](Node *node, int) {
        if (IsA(node, RangeTblEntry))
            visit(*castNode(RangeTblEntry, node));
    });
}

Node *without_implicit_casts(Node *tree) {
    return rewrite_deep(tree, [](Node *node, int) {
        Node *inner = strip_implicit_coercions(node);
        return inner == node ? nullptr : without_implicit_casts(inner);
    });
}

bool swap_names(Node *node, const Swaps *swaps) {
    if (node == nullptr)
        return false;
    auto *table = IsA(node, RangeVar) ? castNode(RangeVar, node) : nullptr;
    List *type = IsA(node, TypeName) ? castNode(TypeName, node)->names : NIL;
    char **schema = table ? &table->schemaname : list_length(type) == 2 ? &linitial_node(String, type)->sval : nullptr;
    if (schema && *schema) {
        char **name = table ? &table->relname : &lsecond_node(String, type)->sval;
        auto swap = std::ranges::find(*swaps, get_relname_relid(*name, get_namespace_oid(*schema, true)), &Swap::from);
        if (swap != swaps->end()) {
            *schema = get_namespace_name(get_rel_namespace(swap->to));
            *name = get_rel_name(swap->to);
        }
    }
    auto callback = reinterpret_cast<WalkerCallback>(reinterpret_cast<void (*)()>(swap_names));
    return raw_expression_tree_walker(node, callback, const_cast<Swaps *>(swaps));
}

Vector<Oid> relations_named(const Query *query, Swaps swaps) {
    Vector<Oid> relations;
    each_entry(query, [&](const RangeTblEntry &entry) {
        auto swap = std::ranges::find(swaps, entry.relid, &Swap::from);
        if (entry.rtekind == RTE_RELATION)
            relations.push_back(swap == swaps.end() ? entry.relid : swap->to);
    });
    relations.sort_distinct();
    return relations;
}

Vector<std::string_view> output_names(const Query *query) {
    Vector<std::string_view> names;
    for (const TargetEntry *entry : each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            names.push_back(entry->resname);
    return names;
}

} // namespace

const char *portable_text(const Query *query) {
    auto *plain = castNode(Query, without_implicit_casts(node(copy(query))));
    // Columns then go by these, and so need not know of a table's new name.
    each_entry(plain, [](RangeTblEntry &entry) {
        if (entry.rtekind == RTE_RELATION && entry.alias == nullptr)
            entry.alias = makeAlias(entry.eref->aliasname, NIL);
    });
    return exact_text(plain);
}

Query *analyze_portable(const char *text, Swaps swaps, std::span<const Oid> parameter_types) {
    RawStmt *statement = linitial_node(RawStmt, pg_parse_query(text));
    swap_names(statement->stmt, &swaps);
    return parse_analyze_fixedparams(statement, text, parameter_types.data(), static_cast<int>(parameter_types.size()),
                                     nullptr);
}

bool is_same_query(const Query *a, const Query *b) {
    auto text_of = [](const Query *query) {
        Query *plain = copy(query);
        each_entry(plain, [](RangeTblEntry &entry) {
            if (entry.rtekind == RTE_RELATION || (entry.rtekind == RTE_SUBQUERY && entry.alias))
                entry.alias = makeAlias("t", entry.alias ? entry.alias->colnames : NIL);
        });
        return exact_text(plain);
    };
    return strcmp(text_of(a), text_of(b)) == 0;
}

bool is_successor(const Query *fresh, const Query *old, Swaps swaps) {
    return std::ranges::equal(output_names(fresh), output_names(old)) &&
           std::ranges::equal(relations_named(fresh, {}), relations_named(old, swaps));
}

} // namespace trickle::pg
