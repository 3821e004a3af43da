#include "relay/groups/condition.hpp"

#include "pg/values/options.hpp"
#include "plan/dependencies/purity.hpp"
#include "table/rollups/horizon.hpp"
#include "pg/catalog/catalog.hpp"

extern "C" {
#include "catalog/objectaccess.h"
#include "optimizer/clauses.h"
}

namespace trickle::relay {

namespace {

constexpr std::string_view tree_prefix = PG_MAJORVERSION ":";

bool is_users_function(Oid function, void *) {
    return function >= FirstNormalObjectId && !OidIsValid(getExtensionOfObject(ProcedureRelationId, function));
}

bool runs_users_code(Node *node, int) {
    // Reading text as a user's type can check a domain's constraints.
    return IsA(node, CoerceToDomain) || (IsA(node, CoerceViaIO) && exprType(node) >= FirstNormalObjectId) ||
           plan::any_function_of(node, is_users_function, nullptr);
}

[[noreturn]] void refuse_functions() {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("a group's condition can call only immutable functions of the server or of an extension"),
            errhint("For any other condition, stream a stream table that selects the rows."));
    pg_unreachable();
}

/// Whoever resumes a group parses its condition, and reading a constant can check a domain's constraints.
Node *parse_calling_nothing(const char *text, const table::NamedColumns &columns) {
    static object_access_hook_type usual_hook;
    usual_hook =
        std::exchange(object_access_hook, [](ObjectAccessType access, Oid catalog, Oid object, int part, void *more) {
            if (access == OAT_FUNCTION_EXECUTE)
                refuse_functions();
            if (usual_hook)
                usual_hook(access, catalog, object, part, more);
        });
    Node *condition = nullptr;
    PG_TRY();
    { condition = table::parse_condition(text, columns); }
    PG_FINALLY();
    { object_access_hook = usual_hook; }
    PG_END_TRY();
    return condition;
}

} // namespace

Node *parse_row_condition(const char *text, const Table &table) {
    table::NamedColumns named;
    pg::Vector<AttrNumber> numbers;
    for (const Column &column : table.columns)
        if (auto now = column.is_published ? pg::latest_attribute(table.root, column.number) : std::nullopt;
            now && !now->attisdropped) {
            named.names.push_back(column.name);
            named.types.push_back({getBaseType(now->atttypid), -1, now->attcollation});
            numbers.push_back(column.number);
        }
    Node *condition = pg::rewrite(parse_calling_nothing(text, named), [&](Node *node) {
        if (IsA(node, Var) && castNode(Var, node)->varattno <= 0)
            pg::Options::refuse("where", "Name the columns one by one.");
        return IsA(node, Var) ? pg::ColumnType::of(node).var(1, numbers[castNode(Var, node)->varattno - 1]) : nullptr;
    });
    if (contain_mutable_functions(condition) || pg::any_node(condition, runs_users_code))
        refuse_functions();
    // Its constants are computed, which may fail.
    pg::make<Condition>(condition);
    return condition;
}

const char *condition_tree(Node *condition) {
    return psprintf("%s%s", tree_prefix.data(), nodeToString(condition));
}

Node *condition_from(const char *tree) {
    return tree && std::string_view(tree).starts_with(tree_prefix)
               ? static_cast<Node *>(stringToNode(tree + tree_prefix.size()))
               : nullptr;
}

Condition::Condition(Node *condition) : is_safe_(!contain_leaked_vars(condition)) {
    pg::Vector<AttrNumber> numbers;
    pg::Vector<pg::ColumnType> types;
    Node *compact = pg::rewrite(condition, [&](Node *node) -> Node * {
        if (!IsA(node, Var))
            return nullptr;
        int index = numbers.intern(castNode(Var, node)->varattno);
        if (index == columns_.size()) {
            columns_.push_back(castNode(Var, node));
            types.push_back(pg::ColumnType::of(node));
        }
        return types[index].var(1, index + 1);
    });
    formula_ = pg::make<pg::Formula>(compact, types.span());
}

} // namespace trickle::relay
