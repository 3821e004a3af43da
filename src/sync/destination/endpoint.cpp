#include "sync/destination/endpoint.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/trees/nodes.hpp"

extern "C" {
#include "access/reloptions.h"
#include "catalog/pg_user_mapping.h"
#include "foreign/foreign.h"
#include "mb/pg_wchar.h"
}

namespace trickle::sync {

namespace {

/// Every destination has it. Set to false, it lets a role connect as a superuser may.
constexpr TrickleOption password_required = {"password_required", TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_PRIVILEGED,
                                             [](const char *value) {
                                                 bool parsed;
                                                 return parse_bool(value, &parsed) ? nullptr : "Give true or false.";
                                             }};

const char *option_in(List *options, const char *name) {
    for (DefElem *option : pg::each<DefElem>(options))
        if (strcmp(option->defname, name) == 0)
            return defGetString(option);
    return nullptr;
}

const TrickleDestination *module_of(const ForeignDataWrapper *wrapper) {
    const char *library = option_in(wrapper->options, "trickle_destination");
    if (library == nullptr)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("foreign-data wrapper \"%s\" is not a destination", wrapper->fdwname),
                errhint("The view trickle.destinations lists those that are."));
    const TrickleDestination *module = reinterpret_cast<TrickleGetDestination *>(
        load_external_function(library, "trickle_destination", true, nullptr))();
    if (module == nullptr || module->version > TRICKLE_DESTINATION_VERSION || module->formats == 0 ||
        !module->options || !module->connect ||
        (module->read_checkpoint ? !module->claim
                                 : module->swap || (module->capabilities & TRICKLE_COLOCATED_CHECKPOINT)) ||
        !module->write || !module->disconnect ||
        (!module->scan && (module->swap || (module->capabilities & TRICKLE_RECONCILIATION))))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("the module of \"%s\" is incomplete, or made for a later trickle", wrapper->fdwname),
                errhint("Build it against this version's trickle_destination.h."));
    return module;
}

pg::Vector<TrickleOption> options_of(const TrickleDestination *module) {
    pg::Vector<TrickleOption> all;
    for (const TrickleOption *option = module->options; option->name; option++)
        all.push_back(*option);
    all.push_back(password_required);
    return all;
}

/// GetUserMapping() raises if there is none, and a destination may need none.
List *user_options(Oid server, Oid role) {
    for (Oid user : {role, InvalidOid})
        if (SearchSysCacheExists2(USERMAPPINGUSERSERVER, ObjectIdGetDatum(user), ObjectIdGetDatum(server)))
            return GetUserMapping(role, server)->options;
    return NIL;
}

/// The statement has secrets in it, and so must stay out of the log.
void refuse_option(int code, const char *message, const char *hint) {
    ereport(ERROR, errcode(code), errmsg_internal("%s", message), errhint("%s", hint), errhidestmt(true));
}

void validate(pg::Vector<TrickleOption> known, List *given, bool is_of_user) {
    known.keep_if([&](const TrickleOption &each) { return !(each.flags & TRICKLE_OPTION_OF_USER) == !is_of_user; });
    const char *names = pg::joined(known, [](const TrickleOption &option) { return option.name; });
    for (DefElem *each : pg::each<DefElem>(given))
        if (std::ranges::count(known, std::string_view(each->defname), &TrickleOption::name) == 0)
            refuse_option(ERRCODE_FDW_INVALID_OPTION_NAME, psprintf("unknown option \"%s\"", each->defname),
                          psprintf("Those of a %s are %s.", is_of_user ? "user mapping" : "server", names));
    for (const TrickleOption &option : known) {
        const char *value = option_in(given, option.name);
        if (!value && (option.flags & TRICKLE_OPTION_REQUIRED))
            refuse_option(ERRCODE_FDW_OPTION_NAME_NOT_FOUND, psprintf("option \"%s\" is missing", option.name),
                          "Add it to OPTIONS.");
        if (value && (option.flags & TRICKLE_OPTION_PRIVILEGED) && !superuser())
            refuse_option(ERRCODE_INSUFFICIENT_PRIVILEGE,
                          psprintf("only a superuser may set option \"%s\"", option.name),
                          "It would give access to the server's own files or identity.");
        if (const char *hint = value && option.check ? option.check(value) : nullptr)
            refuse_option(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE, psprintf("invalid value for option \"%s\"", option.name),
                          hint);
    }
}

/// A short secret is hidden where it stands by itself: gaps in the message's own words would spell it out. Of a long
/// one, a server may quote only the beginning.
void hide(std::string_view secret, char *text) {
    constexpr std::size_t short_size = 3, telling_size = 16;
    auto is_of_word = [](unsigned char byte) { return isalnum(byte) != 0; };
    for (char *at = text; *at != '\0'; at++) {
        std::size_t size = 0;
        while (size < secret.size() && at[size] == secret[size])
            size++;
        bool is_within_word = (at > text && is_of_word(at[-1])) || is_of_word(at[size]);
        if (size >= std::min(secret.size(), telling_size) && (size > short_size || !is_within_word))
            memset(at, '*', size);
    }
}

} // namespace

Endpoint Endpoint::of(Oid server_id, Oid role) {
    const ForeignServer *server = GetForeignServerExtended(server_id, FSV_MISSING_OK);
    if (server == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("the sync's server has been dropped"),
                errhint("Create it again, and resume the sync."));
    if (!SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(role)) || !pg::may_use_server(server_id, role))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for foreign server %s", server->servername),
                errhint("Grant USAGE on it to the sync's owner."));
    List *options = list_concat_copy(server->options, user_options(server_id, role));
    bool needs_password = true;
    if (const char *value = option_in(options, password_required.name))
        parse_bool(value, &needs_password);
    return {server->servername, module_of(GetForeignDataWrapper(server->fdwid)), options,
            superuser_arg(role) || !needs_password, server_id};
}

bool Endpoint::is_copy(Oid server_id) {
    const ForeignServer *server = GetForeignServerExtended(server_id, FSV_MISSING_OK);
    bool is_copy = false;
    // A sync must be able to go when its module no longer loads.
    if (server)
        pg::attempt([&] {
            is_copy = module_of(GetForeignDataWrapper(server->fdwid))->capabilities & TRICKLE_IDEMPOTENT_UPSERTS;
        });
    return is_copy;
}

const char *Endpoint::option(const char *option_name) const {
    return option_in(options, option_name);
}

void Endpoint::require_reconciliation() const {
    if (!can(TRICKLE_RECONCILIATION))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("server \"%s\" cannot be reconciled", name),
                errhint("To send every row again, call trickle.rebuild_sync()."));
}

uint64 Endpoint::digest() const {
    core::Digest digest;
    digest.add(is_trusted);
    for (DefElem *each : pg::each<DefElem>(options)) {
        digest.add(each->defname);
        digest.add(defGetString(each));
    }
    return digest.value();
}

const char *Endpoint::fit_to_show(const char *message) const {
    constexpr std::size_t max_size = 1000;
    char *text = pstrdup(message);
    for (const TrickleOption &each : options_of(module))
        if (const char *secret = each.flags & TRICKLE_OPTION_SECRET ? option(each.name) : nullptr)
            hide(secret, text);
    // As HTTP's Basic scheme sends it.
    if (option("user") && option("password")) {
        Datum login = CStringGetTextDatum(psprintf("%s:%s", option("user"), option("password")));
        Datum lines = DirectFunctionCall2(binary_encode, login, CStringGetTextDatum("base64"));
        std::string_view coded = pg::payload(lines);
        for (std::size_t at = 0, end; at < coded.size(); at = end + 1)
            hide(coded.substr(at, (end = std::min(coded.find('\n', at), coded.size())) - at), text);
    }
    auto size = static_cast<int>(strnlen(text, max_size));
    text[size] = '\0';
    bool is_utf8 = GetDatabaseEncoding() == PG_UTF8;
    for (int i = is_utf8 ? pg_encoding_verifymbstr(PG_UTF8, text, size) : 0; i < size; i++)
        text[i] = IS_HIGHBIT_SET(text[i]) ? '?' : text[i];
    return text;
}

TRICKLE_SQL_FUNCTION(trickle_validate_destination) {
    // The wrapper itself is being created, or it is one of its foreign tables.
    if (Oid catalog = PG_GETARG_OID(2); catalog == ForeignServerRelationId || catalog == UserMappingRelationId)
        validate(options_of(module_of(GetForeignDataWrapperByName(NameStr(*PG_GETARG_NAME(0)), false))),
                 untransformRelOptions(PG_GETARG_DATUM(1)), catalog == UserMappingRelationId);
    // A SQL function that returns void gives null, which the server does not take from a validator.
    PG_RETURN_BOOL(true);
}

TRICKLE_SQL_FUNCTION(trickle_capabilities) {
    constexpr const char *names[] = {"TRANSACTIONAL_BATCHES", "IDEMPOTENT_UPSERTS", "DELETES",
                                     "COLOCATED_CHECKPOINT",  "RECONCILIATION",     "ALIAS_SWAP",
                                     "WHOLE_TRANSACTIONS",    "OLD_ROWS",           "PARTIAL_SWAP",
                                     "TYPED_VALUES",          "EXCLUSIVE_TARGETS"};
    uint32 capabilities = module_of(GetForeignDataWrapper(PG_GETARG_OID(0)))->capabilities;
    pg::Vector<const char *> present;
    for (int bit = 0; const char *name : names)
        if (capabilities & (1U << bit++))
            present.push_back(name);
    return pg::text_array(present.span());
}

} // namespace trickle::sync
