#include "live/subscribers/token.hpp"

#include "feed/identity.hpp"
#include "pg/session/arguments.hpp"
#include "audit/audit.hpp"
#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/values/packing.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "common/hmac.h"
#include "common/sha2.h"
#include "utils/uuid.h"
}

namespace trickle::live {

namespace {

/// The first byte.
constexpr std::string_view token_format = "\1";
constexpr std::size_t signature_size = 16, max_token_size = 8192;

std::string_view base64url(std::string_view bytes) {
    StringInfo text = makeStringInfo();
    for (char c :
         pg::payload(DirectFunctionCall2(binary_encode, pg::varlena_datum(bytes), CStringGetTextDatum("base64"))))
        if (c != '\n' && c != '=')
            appendStringInfoChar(text, c == '+' ? '-' : c == '/' ? '_' : c);
    return {text->data, static_cast<std::size_t>(text->len)};
}

/// Empty unless base64url() gives just that text.
std::string_view from_base64url(std::string_view text) {
    auto is_digit = [](unsigned char c) { return c < 0x80 && (isalnum(c) || c == '-' || c == '_'); };
    if (text.size() > max_token_size || text.size() % 4 == 1 || !std::ranges::all_of(text, is_digit))
        return {};
    StringInfo padded = makeStringInfo();
    for (char c : text)
        appendStringInfoChar(padded, c == '-' ? '+' : c == '_' ? '/' : c);
    while (padded->len % 4 != 0)
        appendStringInfoChar(padded, '=');
    std::string_view bytes = pg::payload(
        DirectFunctionCall2(binary_decode, CStringGetTextDatum(padded->data), CStringGetTextDatum("base64")));
    return base64url(bytes) == text ? bytes : std::string_view();
}

/// In a time that does not tell where they differ.
bool are_equal(std::string_view a, std::string_view b) {
    volatile char difference = 0;
    for (std::size_t i = 0; i < signature_size; i++)
        difference = static_cast<char>(difference | (a[i] ^ b[i]));
    return difference == 0;
}

struct SigningKeys {
    const char *secret;
    const char *previous;
};

const pg::Catalog<SigningKeys> signing_keys("live_key", [](SigningKeys &row, pg::Columns &column) {
    column("secret", row.secret);
    column("previous", row.previous);
});

} // namespace

TokenSigner::TokenSigner() : instance_(feed::instance_id()) {
    for (const SigningKeys &row : signing_keys.select({}))
        for (const char *key : {row.secret, row.previous})
            if (key)
                keys_.push_back(key);
    if (keys_.empty())
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED), errmsg("trickle_store.live_key has no row"),
                errhint("Dump the database, and restore it."));
}

std::string_view TokenSigner::signature(std::string_view key, std::string_view body) const {
    auto bytes = [](const char *data) { return reinterpret_cast<const uint8 *>(data); };
    auto *digest = pg::make_array<uint8>(PG_SHA256_DIGEST_LENGTH);
    pg_hmac_ctx *hmac = pg_hmac_create(PG_SHA256);
    if (pg_hmac_init(hmac, bytes(key.data()), key.size()) < 0 ||
        pg_hmac_update(hmac, bytes(DatumGetPointer(instance_)), UUID_LEN) < 0 ||
        pg_hmac_update(hmac, bytes(body.data()), body.size()) < 0 ||
        pg_hmac_final(hmac, digest, PG_SHA256_DIGEST_LENGTH) < 0)
        elog(ERROR, "could not sign a token: %s", pg_hmac_error(hmac));
    pg_hmac_free(hmac);
    return {reinterpret_cast<const char *>(digest), signature_size};
}

Datum TokenSigner::write(const Token &token) const {
    pg::Packer body;
    body << token.live_query << token.scope << token.subscription << token.sequence << token.place.result
         << token.place.version << token.place.next_version << token.place.events << token.expires_at;
    for (const char *parameter : token.parameters)
        body << parameter;
    StringInfo whole = makeStringInfo();
    for (std::string_view part : {token_format, signature(keys_[0], body.bytes()), body.bytes()})
        pg::append(whole, part);
    return pg::varlena_datum(base64url({whole->data, static_cast<std::size_t>(whole->len)}));
}

Token TokenSigner::read(std::string_view text) const {
    std::string_view whole = from_base64url(text);
    if (!whole.starts_with(token_format) || whole.size() <= token_format.size() + signature_size)
        refuse_token("It is not a resume token.");
    std::string_view given = whole.substr(token_format.size(), signature_size),
                     body = whole.substr(token_format.size() + signature_size);
    if (std::ranges::none_of(keys_, [&](std::string_view key) { return are_equal(signature(key, body), given); }))
        refuse_token("It was not signed by this database, or with a key that has been retired.");
    pg::Unpacker in(body);
    Token token{in.string(), {},          in.bytes(),
                in.number(), in.number(), {in.number(), in.number(), in.number(), in.number()},
                in.number()};
    while (!in.at_end())
        token.parameters.push_back(in.string());
    return token;
}

void refuse_token(const char *detail) {
    ereport(ERROR, errcode(pg::invalid_resume_token), errmsg("invalid resume token"), errdetail("%s", detail),
            errhint("Get a new one from trickle.live_subscribe()."));
    pg_unreachable();
}

TRICKLE_SQL_FUNCTION(trickle_rotate_live_key) {
    audit::record(fcinfo, 0);
    if (!pg::owns(DatabaseRelationId, MyDatabaseId))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_DATABASE, get_database_name(MyDatabaseId));
    const char *previous = pg::Arguments(fcinfo).flag(0) ? "secret" : "NULL";
    pg::run_as_extension_owner([&] {
        pg::run_sql(
            "UPDATE trickle_store.live_key SET secret = gen_random_uuid()::text || gen_random_uuid(), previous = %s",
            previous);
    });
    PG_RETURN_VOID();
}

} // namespace trickle::live
