#include "pg/ddl/ddl.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_extension.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_rewrite.h"
#include "catalog/toasting.h"
#include "commands/tablecmds.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::pg {

namespace {

int own_statements = 0;

} // namespace

void set_catalog_column(Oid catalog_oid, int cache, Oid object, int column, NullableValue value) {
    Relation catalog = table_open(catalog_oid, RowExclusiveLock);
    HeapTuple tuple = SearchSysCacheCopy1(cache, ObjectIdGetDatum(object));
    if (!HeapTupleIsValid(tuple))
        elog(ERROR, "cache lookup failed for relation %u", object);
    Datum datum = value.value_or(0);
    bool is_null = !value;
    tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog), 1, &column, &datum, &is_null);
    CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
    table_close(catalog, RowExclusiveLock);
    CommandCounterIncrement();
}

void forget_grants(Oid table) {
    Oid owner = owner_of(table);
    set_catalog_column(RelationRelationId, RELOID, table, Anum_pg_class_relacl, std::nullopt);
    deleteSharedDependencyRecordsFor(RelationRelationId, table, 0);
    recordDependencyOnOwner(RelationRelationId, table, owner);
    CommandCounterIncrement();
}

bool has_grants(Oid relation) {
    HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relation));
    return tuple && !heap_attisnull(tuple, Anum_pg_class_relacl, nullptr);
}

void run_sql(const char *format, ...) {
    StringInfoData statement;
    initStringInfo(&statement);
    for (int needed = 1; needed > 0;) {
        enlargeStringInfo(&statement, needed);
        va_list arguments;
        va_start(arguments, format);
        needed = appendStringInfoVA(&statement, format, arguments);
        va_end(arguments);
    }
    SPI_connect();
    own_statements++;
    PG_TRY();
    {
        if (int status = SPI_execute(statement.data, false, 0); status < 0)
            elog(ERROR, "could not run \"%s\": %s", statement.data, SPI_result_code_string(status));
    }
    PG_FINALLY();
    { own_statements--; }
    PG_END_TRY();
    SPI_finish();
}

bool is_running_own_sql() {
    return own_statements > 0;
}

ColumnDef *column_definition(const char *name, ColumnType type) {
    return makeColumnDef(name, type.type, type.typmod, type.collation);
}

const char *declared_type(ColumnType type) {
    const char *name =
        format_type_extended(type.type, type.typmod, FORMAT_TYPE_TYPEMOD_GIVEN | FORMAT_TYPE_FORCE_QUALIFY);
    if (!OidIsValid(type.collation))
        return name;
    ObjectAddress collation{CollationRelationId, type.collation, 0};
    return psprintf("%s COLLATE %s", name, getObjectIdentity(&collation, false));
}

DefElem *storage_option(const char *name, const char *value) {
    return makeDefElem(pstrdup(name), node(makeString(pstrdup(value))), -1);
}

Oid create_table(RangeVar *name, List *columns, Oid owner, List *options) {
    CreateStmt *statement = makeNode(CreateStmt);
    statement->relation = name;
    statement->tableElts = columns;
    statement->options = options;
    statement->accessMethod = pstrdup("heap");
    Oid table = DefineRelation(statement, RELKIND_RELATION, owner, nullptr, nullptr).objectId;
    CommandCounterIncrement();
    NewRelationCreateToastTable(table, 0);
    return table;
}

Oid create_private_table(const char *prefix, Oid parent, List *columns, Oid owner, List *options, bool is_logged) {
    ObjectAddress table{RelationRelationId, InvalidOid, 0};
    run_as_extension_owner([&] {
        char *name = ChooseRelationName(prefix, psprintf("%u", parent), "n", store_schema_oid(), false);
        RangeVar *relation = makeRangeVar(pstrdup(store_schema), name, -1);
        relation->relpersistence = is_logged ? RELPERSISTENCE_PERMANENT : RELPERSISTENCE_UNLOGGED;
        table.objectId = create_table(relation, columns, owner, options);
    });
    forget_grants(table.objectId);
    set_catalog_column(RelationRelationId, RELOID, table.objectId, Anum_pg_class_relrowsecurity, BoolGetDatum(true));
    set_full_replica_identity(table.objectId);
    depend_on_extension(table.objectId, DEPENDENCY_EXTENSION);
    return table.objectId;
}

Oid create_private_view(const char *prefix, Oid parent, const char *query) {
    Oid schema = get_namespace_oid("trickle", false);
    const char *name = ChooseRelationName(prefix, nullptr, psprintf("%u", parent), schema, false);
    run_as_extension_owner([&] { run_sql("CREATE VIEW trickle.%s AS %s", quote_identifier(name), query); });
    Oid view = get_relname_relid(name, schema);
    ATExecChangeOwner(view, owner_of(parent), true, AccessExclusiveLock);
    CommandCounterIncrement();
    forget_grants(view);
    // Through the view, dropping one of a user's types or collations would take along the whole extension.
    Oid rule = get_rewrite_oid(view, ViewSelectRuleName, false);
    for (Oid catalog : {TypeRelationId, CollationRelationId})
        deleteDependencyRecordsForClass(RewriteRelationId, rule, catalog, DEPENDENCY_NORMAL);
    depend_on_extension(view, DEPENDENCY_EXTENSION);
    return view;
}

void relabel_column(Oid table, AttrNumber column, ColumnType domain) {
    Relation catalog = table_open(AttributeRelationId, RowExclusiveLock);
    HeapTuple tuple = SearchSysCacheCopyAttNum(table, column);
    auto *form = reinterpret_cast<Form_pg_attribute>(GETSTRUCT(tuple));
    form->atttypid = domain.type;
    form->atttypmod = domain.typmod;
    CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
    table_close(catalog, RowExclusiveLock);
    ObjectAddress dependant{RelationRelationId, table, column}, type{TypeRelationId, domain.type, 0};
    recordDependencyOn(&dependant, &type, DEPENDENCY_NORMAL);
    CommandCounterIncrement();
}

void make_plain_table(Oid view) {
    set_catalog_column(RelationRelationId, RELOID, view, Anum_pg_class_relispopulated, BoolGetDatum(true));
    set_catalog_column(RelationRelationId, RELOID, view, Anum_pg_class_relkind, CharGetDatum(RELKIND_RELATION));
}

void depend_on_extension(Oid table, DependencyType kind) {
    ObjectAddress address{RelationRelationId, table, 0},
        extension{ExtensionRelationId, get_extension_oid("trickle", false), 0};
    recordDependencyOn(&address, &extension, kind);
    CommandCounterIncrement();
}

void set_full_replica_identity(Oid table) {
    Relation relation = table_open(table, ShareRowExclusiveLock);
    Oid index =
        relation->rd_rel->relreplident == REPLICA_IDENTITY_INDEX ? RelationGetReplicaIndex(relation) : InvalidOid;
    table_close(relation, NoLock);
    if (OidIsValid(index))
        set_catalog_column(IndexRelationId, INDEXRELID, index, Anum_pg_index_indisreplident, BoolGetDatum(false));
    set_catalog_column(RelationRelationId, RELOID, table, Anum_pg_class_relreplident,
                       CharGetDatum(REPLICA_IDENTITY_FULL));
}

void drop_relation(Oid relation) {
    if (!exists(relation))
        return;
    ObjectAddress address{RelationRelationId, relation, 0};
    // Anyone can build a view on one that they cannot read.
    performDeletion(&address, DROP_CASCADE, PERFORM_DELETION_INTERNAL | PERFORM_DELETION_SKIP_EXTENSIONS);
    CommandCounterIncrement();
}

Oid find_function(const char *schema, const char *name, std::initializer_list<Oid> argument_types) {
    // LookupFuncName would need USAGE on the schema.
    oidvector *types = buildoidvector(argument_types.begin(), static_cast<int>(argument_types.size()));
    Oid function = GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name), PointerGetDatum(types),
                                   ObjectIdGetDatum(get_namespace_oid(schema, false)));
    if (!OidIsValid(function))
        elog(ERROR, "function %s.%s does not exist", schema, name);
    return function;
}

Vector<Form_pg_attribute> live_columns(Relation relation) {
    TupleDesc columns = CreateTupleDescCopyConstr(RelationGetDescr(relation));
    Vector<Form_pg_attribute> live;
    for (int i = 0; i < columns->natts; i++)
        if (!TupleDescAttr(columns, i)->attisdropped)
            live.push_back(TupleDescAttr(columns, i));
    return live;
}

Vector<Form_pg_attribute> live_columns(Oid oid) {
    Relation table = table_open(oid, AccessShareLock);
    Vector<Form_pg_attribute> columns = live_columns(table);
    table_close(table, NoLock);
    return columns;
}

Vector<Oid> parents_of(Oid relation) {
    Vector<Oid> parents;
    each_system_row(InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid, relation, nullptr,
                    [&](HeapTuple row) { parents.push_back(form_of<FormData_pg_inherits>(row).inhparent); });
    return parents;
}

Vector<Oid> ancestors_of(Oid relation) {
    Vector<Oid> ancestors = parents_of(relation);
    for (int i = 0; i < ancestors.size(); i++)
        for (Oid parent : parents_of(ancestors[i]))
            ancestors.intern(parent);
    return ancestors;
}

Vector<Oid> children_of(Oid relation, Snapshot snapshot) {
    Vector<Oid> children;
    each_system_row(InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, relation, snapshot,
                    [&](HeapTuple row) {
                        if (const auto &child = form_of<FormData_pg_inherits>(row); !child.inhdetachpending)
                            children.push_back(child.inhrelid);
                    });
    std::ranges::sort(children);
    return children;
}

} // namespace trickle::pg
