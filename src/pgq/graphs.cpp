#include "pgq/graphs.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/roles.hpp"
#include "pg/session/settings.hpp"
#include "pgq/analyze.hpp"
#include "pg/catalog/carrier.hpp"
#include "pg/trees/queries.hpp"
#include "pg/ddl/followers.hpp"

extern "C" {
#include "utils/ruleutils.h"
}

namespace trickle::pgq {

namespace {

/// The name of the view's column.
constexpr const char *graph_marker = "trickle_property_graph";

[[noreturn]] void refuse_damaged(Oid view) {
    ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
            errmsg("view \"%s\" is not the definition of a property graph", get_rel_name(view)),
            errhint("Drop it, and call trickle.create_property_graph()."));
    pg_unreachable();
}

/// What one WITH query says, in the place of the names that stand for it in the stored statement.
class StoredElement {
  public:
    StoredElement(Oid view, const CommonTableExpr *stored) : view_(view), query_(castNode(Query, stored->ctequery)) {
        if (list_length(query_->rtable) != 1 || rt_fetch(1, query_->rtable)->rtekind != RTE_RELATION)
            refuse_damaged(view);
    }

    Oid table() const { return rt_fetch(1, query_->rtable)->relid; }

    Node *value(const core::Text &name) const {
        for (const TargetEntry *entry : pg::each<TargetEntry>(query_->targetList))
            if (entry->resname && name.text == entry->resname)
                return pg::node(entry->expr);
        refuse_damaged(view_);
    }

    void name_columns(std::span<core::Text> columns) const {
        if (columns.empty())
            refuse_damaged(view_);
        for (core::Text &column : columns) {
            if (!IsA(value(column), Var))
                refuse_damaged(view_);
            column.text = get_attname(table(), castNode(Var, value(column))->varattno, false);
        }
    }

  private:
    Oid view_;
    const Query *query_;
};

/// A copy of the items, each changed by `change`.
template <class T, class Change>
std::span<T> changed_copy(std::span<T> items, Change change) {
    pg::Vector<T> copy;
    for (const T &item : items)
        change(copy.push_back(item));
    return copy.span();
}

} // namespace

void install() {
    static pg::Follower graphs = pg::view_follower;
    graphs.kind = "property graph";
    graphs.users_of = [](Oid relation) {
        pg::Vector<Oid> views = pg::view_follower.users_of(relation);
        views.keep_if(is_graph);
        return views;
    };
    pg::add_follower(graphs);
}

RangeVar *relation_name(std::string_view sql) {
    return makeRangeVarFromNameList(pg::parse_qualified_name(c_string(sql)));
}

bool is_graph(Oid relation) {
    return get_rel_relkind(relation) == RELKIND_VIEW && get_attnum(relation, graph_marker) == 1;
}

Oid readable_graph(const RangeVar *name) {
    Oid view = RangeVarGetRelid(name, AccessShareLock, true);
    if (!is_graph(view))
        ereport(ERROR, errcode(OidIsValid(view) ? ERRCODE_WRONG_OBJECT_TYPE : ERRCODE_UNDEFINED_TABLE),
                errmsg(OidIsValid(view) ? "\"%s\" is not a property graph" : "property graph \"%s\" does not exist",
                       name->relname),
                errhint("The view trickle.property_graphs lists those that you may use."));
    if (pg_class_aclcheck(view, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for property graph \"%s\"", name->relname), errhint("GRANT SELECT on it."));
    return view;
}

void spell_property(core::Property &property, Node *expression, Oid table) {
    pg::run_as(GetUserId(), [&] {
        pg::set_locally("search_path", "pg_catalog");
        pg::set_locally("extra_float_digits", "3");
        property.value.text =
            deparse_expression(expression, deparse_context_for(get_rel_name(table), table), false, false);
        property.type = format_type_be(exprType(expression));
    });
}

core::Graph read_graph(Oid view) {
    Relation relation = table_open(view, AccessShareLock);
    Query *query = pg::copy(get_view_query(relation));
    table_close(relation, NoLock);
    std::optional<pg::Options> carried =
        pg::read_carrier(pg::nth(pg::outputs_of(query), 0), psprintf("property graph \"%s\"", get_rel_name(view)));
    if (!carried || !carried->has("statement"))
        refuse_damaged(view);
    core::Memory &memory = pg::arena();
    std::string_view statement = carried->string("statement");
    core::Graph graph = pg::call_core([&] { return core::parse_graph(statement, dialect(), memory); });
    if (list_length(query->cteList) != std::ssize(graph.elements))
        refuse_damaged(view);

    graph.name.text = pg::qualified_name(view);
    auto stored = [&](const core::Element *element) {
        return StoredElement(view, list_nth_node(CommonTableExpr, query->cteList, element - graph.elements.data()));
    };
    for (core::Element &element : graph.elements) {
        StoredElement own = stored(&element);
        element.table.text = pg::qualified_name(own.table());
        own.name_columns(element.key);
        for (const core::Endpoint *end : {&element.source, &element.destination})
            if (element.is_edge) {
                if (end->columns.size() != end->references.size())
                    refuse_damaged(view);
                own.name_columns(end->columns);
                stored(graph.element(end->vertex.text)).name_columns(end->references);
            }
        for (const core::Label &label : element.labels)
            for (core::Property &property : label.properties)
                spell_property(property, own.value(property.value), own.table());
    }
    return graph;
}

bool is_stored_as(Oid view, core::Graph graph) {
    core::Graph stored = read_graph(view);
    graph.name = stored.name;
    core::Memory &memory = pg::arena();
    core::Dialect own = dialect();
    return pg::call_core(
        [&] { return core::print_graph(graph, own, memory) == core::print_graph(stored, own, memory); });
}

void store_graph(const RangeVar *name, const core::Graph &graph, bool replaces) {
    // By element: the SQL of what its WITH query selects.
    auto *values = pg::make_array<pg::Vector<std::string_view>>(graph.elements.size());
    auto stand_in = [&](const core::Text &alias, std::string_view sql) {
        return psprintf("c%d", values[graph.element(alias.text) - graph.elements.data()].intern(sql) + 1);
    };
    auto stand_ins = [&](const core::Text &alias, std::span<core::Text> columns) {
        return changed_copy(columns, [&](core::Text &column) {
            column.text = stand_in(alias, quote_identifier(c_string(column.text)));
        });
    };
    core::Graph stored{
        {"g"}, changed_copy(graph.elements, [&](core::Element &element) {
            element.table.text = "t";
            element.key = stand_ins(element.alias, element.key);
            for (core::Endpoint *end : {&element.source, &element.destination})
                *end = {end->vertex, stand_ins(element.alias, end->columns), stand_ins(end->vertex, end->references)};
            element.labels = changed_copy(element.labels, [&](core::Label &label) {
                label.properties = changed_copy(label.properties, [&](core::Property &property) {
                    property.value.text = stand_in(element.alias, property.value.text);
                });
            });
        })};

    StringInfo with = makeStringInfo();
    for (std::size_t i = 0; i < graph.elements.size(); i++) {
        appendStringInfo(with, "%s element_%zu AS (SELECT", i == 0 ? "WITH" : ",", i + 1);
        for (int column = 0; column < values[i].size(); column++)
            appendStringInfo(with, "%s %s AS c%d", column == 0 ? "" : ",", c_string(values[i][column]), column + 1);
        appendStringInfo(with, " FROM %s)", c_string(graph.elements[i].table.text));
    }
    core::Memory &memory = pg::arena();
    std::string_view statement = pg::call_core([&] { return core::print_graph(stored, dialect(), memory); });
    pg::run_sql(
        "CREATE %sVIEW %s AS %s SELECT %s::trickle.definition::pg_catalog.text AS %s", replaces ? "OR REPLACE " : "",
        quote_qualified_identifier(get_namespace_name(RangeVarGetCreationNamespace(name)), name->relname), with->data,
        quote_literal_cstr(pg::carried_text(pg::Json::object({{"statement", pg::Json::string(c_string(statement))}}))),
        graph_marker);
}

} // namespace trickle::pgq
