#include "sync/mapping/transform.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/settings.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "plan/dependencies/foundations.hpp"

extern "C" {
#include "parser/analyze.h"
#include "parser/parse_param.h"
#include "utils/queryenvironment.h"
}

namespace trickle::sync {

namespace {

void refuse(const relay::Table &table, const char *problem) {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("the transform of table %s cannot have %s", table.name, problem),
            errhint("A transform is a SELECT with a WHERE, over one row. For more, sync a stream table."));
}

/// Its FROM, which may be left out, comes to name a relation that has only these columns.
Query *analyze(const char *text, const relay::Table &table, TupleDesc columns) {
    List *statements = pg_parse_query(text);
    RawStmt *raw = list_length(statements) == 1 ? linitial_node(RawStmt, statements) : nullptr;
    if (raw == nullptr || !IsA(raw->stmt, SelectStmt))
        return refuse(table, "anything but one SELECT"), nullptr;
    auto *select = castNode(SelectStmt, raw->stmt);
    if (select->op != SETOP_NONE || select->withClause || select->intoClause || select->valuesLists ||
        select->lockingClause)
        refuse(table, "WITH, VALUES, INTO, FOR UPDATE or a set operation");
    RangeVar *own = makeRangeVarFromNameList(pg::parse_qualified_name(table.name));
    for (RangeVar *from : pg::each<RangeVar>(select->fromClause)) {
        if (list_length(select->fromClause) > 1 || !IsA(from, RangeVar) || strcmp(from->relname, own->relname) != 0 ||
            (from->schemaname && strcmp(from->schemaname, own->schemaname) != 0))
            refuse(table, "anything but that table in FROM");
        own->alias = from->alias;
    }
    own->schemaname = nullptr;
    select->fromClause = list_make1(own);

    auto *relation = pg::make<EphemeralNamedRelationData>();
    relation->md = {.name = own->relname, .tupdesc = columns, .enrtype = ENR_NAMED_TUPLESTORE};
    QueryEnvironment *environment = create_queryEnv();
    register_ENR(environment, relation);
    Query *query = parse_analyze_fixedparams(raw, text, nullptr, 0, environment);
    if (query->hasSubLinks || query->hasAggs || query->hasWindowFuncs || query->hasTargetSRFs)
        refuse(table, "a subquery, an aggregate, a window or a set-returning function");
    if (query->groupClause || query->groupingSets || query->havingQual || query->distinctClause || query->sortClause ||
        query->limitCount || query->limitOffset)
        refuse(table, "GROUP BY, DISTINCT, ORDER BY or LIMIT");
    if (const char *call = plan::call_labelled_mutable_in(list_make2(query->targetList, query->jointree->quals)))
        refuse(table, call);
    return query;
}

bool add_function(Oid function, void *digest) {
    if (function < FirstNormalObjectId)
        return false;
    HeapTuple row = SearchSysCacheCopy1(PROCOID, function);
    bool is_null;
    SysCacheGetAttr(PROCOID, row, Anum_pg_proc_prosqlbody, &is_null);
    Datum body = is_null ? SysCacheGetAttr(PROCOID, row, Anum_pg_proc_prosrc, &is_null)
                         : OidFunctionCall1(F_PG_GET_FUNCTION_SQLBODY, function);
    static_cast<core::Digest *>(digest)->add(pg::payload(body));
    return false;
}

bool add_definition(Oid function, void *sum) {
    *static_cast<uint64 *>(sum) += core::hash_bytes(plan::function_definition(function));
    return false;
}

pg::Vector<int> published_columns(const relay::Table &table) {
    pg::Vector<int> indexes;
    for (int i = 0; i < table.columns.size(); i++)
        if (table.columns[i].is_published)
            indexes.push_back(i);
    return indexes;
}

TupleDesc describe_columns(const relay::Table &table, const pg::Vector<int> &indexes) {
    TupleDesc columns = CreateTemplateTupleDesc(indexes.size());
    for (AttrNumber number = 1; int index : indexes) {
        pg::ColumnType type = type_of(table, table.columns[index]);
        TupleDescInitEntry(columns, number, table.columns[index].name, type.type, type.typmod, 0);
        TupleDescInitEntryCollation(columns, number++, type.collation);
    }
    return columns;
}

} // namespace

bool has_type(const relay::Column &column) {
    return SearchSysCacheExists1(TYPEOID, ObjectIdGetDatum(column.type));
}

pg::ColumnType type_of(const relay::Table &table, const relay::Column &column) {
    if (!has_type(column))
        return {TEXTOID, -1, DEFAULT_COLLATION_OID};
    if (std::optional<FormData_pg_attribute> now = pg::latest_attribute(table.root, column.number);
        now && now->atttypid == column.type)
        return pg::ColumnType::of(&*now);
    return {column.type, -1, get_typcollation(column.type)};
}

void pin_mapping_settings(const char *search_path) {
    pg::pin_output_settings();
    const std::pair<const char *, const char *> settings[] = {{"search_path", search_path},
                                                              {"lc_numeric", "C"},
                                                              {"lc_time", "C"},
                                                              {"xmlbinary", "base64"},
                                                              {"xmloption", "content"},
                                                              {"array_nulls", "on"},
                                                              {"standard_conforming_strings", "on"},
                                                              {"transform_null_equals", "off"},
                                                              {"default_text_search_config", "pg_catalog.simple"}};
    for (auto [name, value] : settings)
        pg::set_locally(name, value);
}

void require_trusted_functions(const char *query_text, const relay::Table &table) {
    Query *query = analyze(query_text, table, describe_columns(table, published_columns(table)));
    for (Oid function : plan::foundations_of(query).functions)
        if (!has_privs_of_role(pg::form_of<FormData_pg_proc>(SearchSysCacheCopy1(PROCOID, function)).proowner,
                               GetUserId()))
            ereport(
                ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("the sync would run another role's function %s with your privileges",
                       format_procedure(function)),
                errhint(
                    "Resume it as the function's owner, or vouch for it by giving the option \"transform\" again."));
}

Transform::Transform(const char *query_text, const relay::Table &table) : visible_(published_columns(table)) {
    TupleDesc columns = describe_columns(table, visible_);
    for (int index : visible_)
        if (!has_type(table.columns[index]))
            typeless_.push_back(index);
    context_->ecxt_scantuple = MakeSingleTupleTableSlot(columns, &TTSOpsVirtual);

    Query *query = analyze(query_text, table, columns);
    digest_.add(query_text);
    pg::each_node(list_make2(query->targetList, query->jointree->quals), [&](Node *node, int) { note_uses(node); });
    for (int index : inputs_)
        input_types_.push_back(pg::JsonType::of(table.columns[index].type));
    plan::Foundations foundations = plan::foundations_of(query);
    foundations_ = foundations.digest - foundations.guessed;
    pg::each_node(query, [&](Node *node, int) { plan::any_function_of(node, add_definition, &foundations_); });
    surroundings_ = plan::collation_versions(query, foundations) + foundations.guessed;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList)) {
        AttrNumber number = IsA(entry->expr, Var) ? castNode(Var, entry->expr)->varattno : 0;
        outputs_.push_back(
            {entry->resname, pg::ColumnType::of(pg::node(entry->expr)), number > 0 ? visible_[number - 1] : -1});
        expressions_.push_back(ExecInitExpr(expression_planner(entry->expr), nullptr));
    }
    if (Node *condition = query->jointree->quals)
        filter_ = ExecInitExpr(expression_planner(pg::expr(condition)), nullptr);
}

void Transform::note_uses(Node *node) {
    plan::any_function_of(node, add_function, &digest_);
    // A literal such as 'today' is another constant each time that it is read.
    if (auto *constant = reinterpret_cast<Const *>(node);
        IsA(node, Const) && !constant->constisnull && constant->constbyval)
        digest_.add(constant->constvalue);
    if (!IsA(node, Var))
        return;
    for (AttrNumber number = 1; int index : visible_)
        if (AttrNumber used = castNode(Var, node)->varattno; used == number++ || used == 0)
            inputs_.intern(index);
}

/// Not under run_as(), which for each row would cost more than the rest. The caller's undoes what the functions set.
relay::Cell Transform::evaluate(ExprState *expression) {
    Oid outer_role;
    int security;
    GetUserIdAndSecContext(&outer_role, &security);
    SetUserIdAndSecContext(role_, security);
    relay::Cell cell;
    cell.value = ExecEvalExpr(expression, context_, &cell.is_null);
    SetUserIdAndSecContext(outer_role, security);
    return cell;
}

pg::Vector<pg::JsonType::Label> Transform::written_labels(const relay::Cell *row) const {
    pg::Vector<pg::JsonType::Label> labels;
    for (int i = 0; i < inputs_.size(); i++)
        if (const relay::Cell &cell = row[inputs_[i]]; input_types_[i] && !cell.is_null && !cell.look.empty())
            input_types_[i]->find_labels(cell.value, pg::json_tree(pg::varlena_datum(cell.look)), labels);
    return labels;
}

bool Transform::takes(const relay::Cell *row) {
    TupleTableSlot *slot = ExecClearTuple(context_->ecxt_scantuple);
    for (int i = 0; int index : visible_) {
        bool is_text = !row[index].look.empty() && sees_as_text(index);
        slot->tts_values[i] = is_text ? pg::varlena_datum(row[index].look_as_text()) : row[index].value;
        slot->tts_isnull[i++] = row[index].is_null && !is_text;
    }
    ExecStoreVirtualTuple(slot);
    relay::Cell verdict = filter_ ? evaluate(filter_) : relay::Cell{BoolGetDatum(true), false};
    return !verdict.is_null && DatumGetBool(verdict.value);
}

bool Transform::apply(const relay::Cell *row, relay::Cell *result) {
    if (!takes(row))
        return false;
    for (ExprState *expression : expressions_)
        *result++ = evaluate(expression);
    return true;
}

} // namespace trickle::sync
