#include "pgq/defaults.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pgq/graphs.hpp"

extern "C" {
#include "parser/analyze.h"
#include "parser/parse_oper.h"
}

namespace trickle::pgq {

namespace {

class Completion {
  public:
    Completion(core::Graph &graph, const char *statement, ErrorPlace &place)
        : graph_(graph), statement_(statement), place_(place) {}

    /// Vertex tables first.
    void complete(core::Element &element) {
        place_.blame(element.table);
        Oid table = tables_.push_back(RangeVarGetRelid(relation_name(element.table.text), AccessShareLock, false));
        if (get_rel_persistence(table) == RELPERSISTENCE_TEMP || get_rel_relkind(table) == RELKIND_SEQUENCE ||
            !OidIsValid(get_rel_type_id(table)) || get_rel_relkind(table) == RELKIND_COMPOSITE_TYPE)
            ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                    errmsg("\"%s\" cannot be a table of a property graph", get_rel_name(table)),
                    errhint("Use a table or a view that is not temporary."));
        if (pg_class_aclcheck(table, GetUserId(), ACL_SELECT) != ACLCHECK_OK &&
            pg_attribute_aclcheck_all(table, GetUserId(), ACL_SELECT, ACLMASK_ANY) != ACLCHECK_OK)
            aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table));
        element.table.text = pg::qualified_name(table);
        if (element.key.empty())
            element.key = primary_key(table, element.table);
        for (const core::Text &column : element.key)
            column_type(table, column);
        if (element.is_edge) {
            complete(element.source, table);
            complete(element.destination, table);
        }
        for (core::Label &label : element.labels) {
            for (core::Property &property : label.properties)
                spell_property(property, expression_of(property.value, table), table);
            if (label.has_all_columns)
                label.properties = all_columns(table, label);
        }
    }

  private:
    Oid column_type(Oid table, const core::Text &name) {
        place_.blame(name);
        AttrNumber column = get_attnum(table, c_string(name.text));
        if (column <= 0)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("table \"%s\" has no column \"%s\"", get_rel_name(table), c_string(name.text)),
                    errhint("Check its spelling. A name with capitals needs double quotes."));
        return get_atttype(table, column);
    }

    static std::span<core::Text> names_of(Oid table, std::span<const AttrNumber> columns, const core::Text &where) {
        pg::Vector<core::Text> names;
        for (AttrNumber column : columns)
            names.push_back({get_attname(table, column, false), where.offset});
        return names.span();
    }

    static std::span<core::Text> primary_key(Oid table, const core::Text &where) {
        Relation relation = table_open(table, NoLock);
        List *indexes = RelationGetIndexList(relation);
        table_close(relation, NoLock);
        for (Oid index : pg::oids(indexes))
            if (const auto &form = pg::form_of<FormData_pg_index>(SearchSysCacheCopy1(INDEXRELID, index));
                form.indisprimary)
                return names_of(table, {form.indkey.values, static_cast<std::size_t>(form.indnkeyatts)}, where);
        ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                errmsg("table \"%s\" has no primary key", get_rel_name(table)),
                errhint("Give it a KEY (columns) in the graph."));
        pg_unreachable();
    }

    void complete(core::Endpoint &end, Oid table) {
        const core::Element *vertex = graph_.element(end.vertex.text);
        Oid target = tables_[static_cast<int>(vertex - graph_.elements.data())];
        place_.blame(end.vertex);
        if (end.columns.empty())
            follow_foreign_key(end, table, target);
        if (end.references.empty())
            end.references = vertex->key;
        if (end.columns.size() != end.references.size())
            ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                    errmsg("the key has %zu columns, but refers to %zu", end.columns.size(), end.references.size()),
                    errhint("Give as many on each side of REFERENCES."));
        for (std::size_t i = 0; i < end.columns.size(); i++) {
            Oid referenced = column_type(target, end.references[i]);
            ReleaseSysCache(oper(nullptr, list_make1(makeString(pstrdup("="))), column_type(table, end.columns[i]),
                                 referenced, false, -1));
        }
    }

    static void follow_foreign_key(core::Endpoint &end, Oid table, Oid target) {
        Relation relation = table_open(table, NoLock);
        List *keys = pg::copy(RelationGetFKeyList(relation));
        table_close(relation, NoLock);
        int found = 0;
        for (const ForeignKeyCacheInfo *key : pg::each<ForeignKeyCacheInfo>(keys))
            if (key->confrelid == target) {
                auto size = static_cast<std::size_t>(key->nkeys);
                end = {end.vertex, names_of(table, {key->conkey, size}, end.vertex),
                       names_of(target, {key->confkey, size}, end.vertex)};
                found++;
            }
        if (found != 1)
            ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                    errmsg("table \"%s\" has %s foreign key to table \"%s\"", get_rel_name(table),
                           found == 0 ? "no" : "more than one", get_rel_name(target)),
                    errhint("Say which columns are meant, as in SOURCE KEY (from_id) REFERENCES person (id)."));
    }

    Node *expression_of(const core::Text &value, Oid table) {
        core::Memory &memory = pg::arena();
        const char *name = pg::qualified_name(table);
        core::SplicedSql select = pg::call_core([&] {
            core::Splicer out(statement_);
            (out << "SELECT ((").copy(value.offset, value.offset + value.text.size()) << ")) FROM " << name;
            return out.finish(memory);
        });
        Query *query = nullptr;
        place_.blame(value);
        place_.within(select, [&](const char *sql) {
            query = parse_analyze_fixedparams(linitial_node(RawStmt, pg_parse_query(sql)), sql, nullptr, 0, nullptr);
        });
        if (query->commandType != CMD_SELECT || list_length(query->targetList) != 1 || query->hasAggs ||
            query->hasWindowFuncs || query->hasTargetSRFs || query->hasSubLinks)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("a property must be one value that depends on its row alone"),
                    errhint("Put aggregates, subqueries and sets in a view, and make that a table of the graph."));
        return pg::node(linitial_node(TargetEntry, query->targetList)->expr);
    }

    std::span<core::Property> all_columns(Oid table, const core::Label &label) {
        for (const core::Text &exception : label.exceptions)
            column_type(table, exception);
        pg::Vector<core::Property> properties;
        for (Form_pg_attribute column : pg::live_columns(table))
            if (core::Text name{NameStr(column->attname), label.name.offset};
                std::ranges::count(label.exceptions, name) == 0)
                spell_property(properties.push_back({name, name}), pg::ColumnType::of(column).var(1, column->attnum),
                               table);
        return properties.span();
    }

    core::Graph &graph_;
    const char *statement_;
    ErrorPlace &place_;
    /// By element.
    pg::Vector<Oid> tables_;
};

} // namespace

void complete_graph(core::Graph &graph, const char *statement, ErrorPlace &place) {
    Completion completion(graph, statement, place);
    for (core::Element &element : graph.elements)
        completion.complete(element);
    pg::call_core([&] { core::check_labels(graph); });
}

} // namespace trickle::pgq
