#include "table/output/contract.hpp"

#include "core/changes/batch.hpp"
#include "feed/identity.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "plan/dependencies/fingerprint.hpp"
#include "table/definition/rule.hpp"

namespace trickle::table {

namespace {

using pg::Json;

struct RecordedContract {
    Oid table;
    Datum digest;
    int64 generation;
};

const pg::Catalog<RecordedContract> contracts("contract", [](RecordedContract &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("digest", row.digest, BYTEAOID);
    column("generation", row.generation);
});

Json columns_of(Oid table) {
    pg::Vector<Json> columns;
    for (Form_pg_attribute column : pg::live_columns(table))
        columns.push_back(Json::object({{"name", Json::string(NameStr(column->attname))},
                                        {"type", Json::number(column->atttypid)},
                                        {"typmod", Json::number(column->atttypmod)},
                                        {"collation", Json::number(column->attcollation)}}));
    return Json::array(columns);
}

Json document_of(const Compiled &compiled) {
    const Definition &definition = compiled.definition;
    const plan::Circuit &circuit = compiled.circuit();
    pg::Vector<Json> settings, identity;
    for (const char *setting : definition.settings)
        settings.push_back(Json::string(setting));
    for (int column : identity_columns(circuit))
        identity.push_back(Json::number(column + 1));
    plan::Meaning meaning;
    run_as_table(definition, [&] { meaning = plan::meaning_of(circuit.query, false, plan::Views::ByIdentity); });
    return Json::object({{"contract_version", Json::number(contract_version)},
                         {"batch_format_version", Json::number(output_batch_version)},
                         {"row_identity_version", Json::number(row_identity_version)},
                         {"instance_id", Json::string(OidOutputFunctionCall(F_UUID_OUT, feed::instance_id()))},
                         {"stream_table", Json::number(definition.table)},
                         {"owner", Json::number(pg::owner_of(definition.table))},
                         {"refresh_mode", Json::string(mode_names[static_cast<int>(definition.mode)])},
                         {"settings", Json::array(settings)},
                         {"columns", columns_of(definition.table)},
                         {"identity_columns", Json::array(identity)},
                         {"query_digest", Json::hex(pg::sha256(nodeToString(stored_query(definition.table))))},
                         {"sources", Json::array(meaning.relations.span())},
                         {"functions", Json::array(meaning.functions.span())},
                         {"definitions_digest", Json::hex(pg::sha256(meaning.definitions))}});
}

} // namespace

Contract contract_of(const Compiled &compiled) {
    Oid table = compiled.definition.table;
    Contract contract{document_of(compiled), 0, 0};
    contract.digest = contract.document.digest();
    auto is_on_record = [&] {
        std::optional<RecordedContract> row = contracts.find({table});
        bool is_same = row && is_same_digest(row->digest, contract.digest);
        contract.generation = (row ? row->generation : 0) + (is_same ? 0 : 1);
        return is_same;
    };
    if (is_on_record() || XactReadOnly)
        return contract;
    pg::lock(pg::Lock::Contract, table, ExclusiveLock);
    if (!is_on_record())
        contracts.put({table, contract.digest, contract.generation});
    return contract;
}

void note_contract(Oid table) {
    if (contracts.find({table}) || get_definition(table).is_external)
        contract_of(compile(table));
}

int64 recorded_generation(Oid table) {
    return contracts.find({table}).value_or(RecordedContract{}).generation;
}

void forget_contract(Oid table) {
    contracts.remove({table});
}

pg::Vector<int> identity_columns(const plan::Circuit &circuit) {
    return circuit.key ? circuit.key->columns : pg::first_numbers(circuit.root().columns.size());
}

void require_digest(Datum expected, Datum actual, const char *of_what) {
    if (!is_same_digest(expected, actual))
        ereport(ERROR, errcode(pg::contract_mismatch), errmsg("the contract of %s is not the one expected", of_what),
                errdetail("Its digest is %s.", Json::hex(actual).source),
                errhint("Read the contract again, and check that your program still suits it."));
}

} // namespace trickle::table
