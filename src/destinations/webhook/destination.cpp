// A webhook: a signed POST for each batch, one at a time, so that the order holds. trickle keeps the checkpoint, and
// moves it once the endpoint has taken the whole batch. A request that is refused for its content is halved until one
// record is to blame.
#include "destinations/base64.hpp"
#include "destinations/curl/client.hpp"
#include "destinations/options.hpp"
#include "destinations/text.hpp"
#include "destinations/webhook/message.hpp"

#include <ctime>
#include <map>
#include <random>
#include <utility>

namespace trickle::destination::webhook {

namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::seconds;

constexpr long bad_request = 400, gone = 410, too_large = 413, unprocessable = 422;
constexpr Seconds longest_backoff = 5min, longest_retry_after = 1h, default_pause_after = 72h;

/// What a retry needs to know. It outlasts the connection, which any failure ends. Without it, as after a restart,
/// changes come again, perhaps in a request with another id.
struct Attempts {
    Progress taken;
    /// The end of a request that the endpoint may have acted on. Its retry ends there too, and so has the same id.
    Progress in_doubt;
    std::optional<Clock::time_point> failing_since;
    Clock::time_point failed_at;
};

/// By sync and URL, while a transaction or a batch is unfinished.
std::map<std::string, Attempts> &unfinished() {
    static std::map<std::string, Attempts> all;
    return all;
}

/// Between two transactions if there are several.
std::size_t middle_of(Records records) {
    std::size_t half = records.size() / 2;
    auto begin = std::ranges::lower_bound(records, records[half].position, {}, &TrickleRecord::position);
    auto end = std::ranges::upper_bound(records, records[half].position, {}, &TrickleRecord::position);
    if (begin != records.begin())
        return begin - records.begin();
    return end != records.end() ? end - begin : half;
}

std::string summary_of(const curl::Answer &answer) {
    return "HTTP status " + std::to_string(answer.status);
}

/// An endpoint may quote a request's headers, or a secret in pieces or with escapes. trickle itself hides only what
/// begins as a secret does.
std::string quote_of(const std::string &body, const Host &host) {
    constexpr std::size_t telling_size = 8;
    auto option = [&](const char *name) { return std::string(host.option(name) ? host.option(name) : ""); };
    std::string quote = body, login = base64_of(option("user") + ":" + option("password"));
    for (const std::string &secret :
         {option("secret"), option("previous_secret"), option("token"), option("password"), login})
        for (std::size_t at = 0; at + telling_size <= body.size(); at++)
            if (secret.find(std::string_view(body).substr(at, telling_size)) != std::string::npos)
                quote.replace(at, telling_size, telling_size, '*');
    std::ranges::replace_if(
        quote, [](unsigned char byte) { return byte < ' '; }, ' ');
    return quote;
}

class Connection {
  public:
    explicit Connection(const Host &host);

    /// An endpoint keeps nothing that a sync could take from another.
    static Occupancy inspect(std::uint32_t) { return {.is_own = true}; }
    bool write(const TrickleBatch &batch);

  private:
    Attempts &attempts() const { return unfinished()[name_]; }
    bool deliver(const TrickleBatch &batch, Records records, OldRows old_rows = OldRows::Kept);
    curl::Answer post(const Message &message);
    [[noreturn]] void fail(const std::string &reason, Seconds retry_after) const;

    const Host &host_;
    curl::Client client_{host_};
    std::string url_, name_;
    std::vector<std::string> keys_;
    std::size_t max_size_ = SIZE_MAX;
    Seconds pause_after_ = default_pause_after;
};

const char *check_url(const char *text) {
    std::string_view whole = text, place = whole.substr(0, whole.find_first_of("/?", whole.find("://") + 3));
    std::optional<Url> url = Url::parse(place);
    auto is_odd = [](unsigned char byte) { return byte <= ' ' || byte > '~' || byte == '#' || byte == '\\'; };
    bool is_sound = url && (url->scheme == "http" || url->scheme == "https") && std::ranges::none_of(whole, is_odd);
    return is_sound ? nullptr : "Write it as in https://host/path. Credentials go in a user mapping.";
}

Connection::Connection(const Host &host) : host_(host) {
    if (!host.option("url") || check_url(host.option("url")))
        throw Failure("the server has no sound url");
    url_ = host.option("url");
    name_ = url_ + " " + host.sync.origin + " " + host.sync.name;
    if (!host.option("secret"))
        throw Failure("there is no secret to sign with; give the sync's owner a user mapping with one");
    for (const char *name : {"secret", "previous_secret"})
        if (const char *secret = host.option(name)) {
            std::optional<std::string> key = key_of(secret);
            keys_.push_back(key ? *key : throw Failure(std::string("the user mapping has no sound ") + name));
        }
    if (const char *size = host.option("max_request_size"))
        max_size_ = positive_number(size);
    if (const char *seconds = host.option("pause_after"))
        pause_after_ = Seconds(positive_number(seconds));
}

/// The wait grows with the outage. Its random part keeps many syncs from coming back at once.
void Connection::fail(const std::string &reason, Seconds retry_after) const {
    Attempts &own = attempts();
    Clock::time_point now = Clock::now();
    // A gap that no wait explains is a pause, in which nothing was tried.
    if (now - std::exchange(own.failed_at, now) > 2 * longest_retry_after + host_.timeout() || !own.failing_since)
        own.failing_since = now;
    auto outage = std::chrono::floor<Milliseconds>(now - own.failing_since.value_or(now));
    if (outage >= pause_after_) {
        own.failing_since.reset();
        throw Refusal("it has been failing for longer than pause_after allows: " + reason);
    }
    std::int64_t backoff = std::min<Milliseconds>(outage / 4, longest_backoff).count();
    std::random_device chance;
    host_.put_off(std::max<Milliseconds>(std::min(retry_after, longest_retry_after),
                                         Milliseconds(std::uniform_int_distribution(backoff / 2, backoff)(chance))));
    throw Failure(reason);
}

curl::Answer Connection::post(const Message &message) {
    std::string timestamp = std::to_string(std::time(nullptr)), signatures = "webhook-signature:";
    for (const std::string &key : keys_)
        signatures += " " + message.signature(key, timestamp);
    try {
        return client_.send({.method = "POST",
                             .url = url_,
                             .body = message.body,
                             .headers = {"User-Agent: trickle", "webhook-id: " + message.id,
                                         "webhook-timestamp: " + timestamp, signatures},
                             .is_busy = true,
                             .is_glanced_at = true});
    } catch (const Failure &failure) {
        fail(failure.what(), {});
    }
}

/// Returns false once it has rejected a record, and sends none that follow it.
bool Connection::deliver(const TrickleBatch &batch, Records records, OldRows old_rows) {
    if (records.empty())
        return true;
    std::string reason;
    bool is_too_large = true;
    if (Message message(host_, batch, records, old_rows); message.body.size() > max_size_) {
        reason = "a request with only this record has " + std::to_string(message.body.size()) +
                 " bytes, and max_request_size is " + std::to_string(max_size_);
    } else {
        // A replay is out of order, and always alone in its request.
        Attempts unrecorded, &own = batch.is_repair ? unrecorded : attempts();
        own.in_doubt = {batch, records.back()};
        curl::Answer answer = post(message);
        if (answer.is_good()) {
            own.taken = own.in_doubt;
            attempts().failing_since.reset();
            return true;
        }
        if (answer.status == gone)
            throw Refusal(summary_of(answer) + ": the endpoint wants no more requests");
        if (answer.status != bad_request && answer.status != too_large && answer.status != unprocessable)
            fail(summary_of(answer) + (answer.status / 100 == 3 ? ", and redirects are not followed" : ""),
                 answer.retry_after);
        own.in_doubt = {};
        is_too_large = answer.status == too_large;
        reason = summary_of(answer) + (answer.body.empty() ? "" : ": " + quote_of(answer.body, host_));
    }
    if (records.size() > 1) {
        std::size_t middle = middle_of(records);
        return deliver(batch, records.first(middle)) && deliver(batch, records.subspan(middle));
    }
    // Or the change that mends a row that is too large would be poison too.
    if (is_too_large && old_rows == OldRows::Kept && records.front().old_document.data)
        return deliver(batch, records, OldRows::LeftOut);
    // Neither can be set aside.
    if (records.front().operation == TRICKLE_TRUNCATE || records.front().operation == TRICKLE_COMMIT)
        throw Refusal(reason);
    host_.reject(records.data() - batch.records, reason);
    return false;
}

bool Connection::write(const TrickleBatch &batch) {
    Records records = records_of(batch);
    records = records.subspan(attempts().taken.covered(batch, records));
    std::size_t again = attempts().in_doubt.covered(batch, records);
    if (!deliver(batch, records.first(again)) || !deliver(batch, records.subspan(again)))
        return false;
    if (batch.next && !batch.is_repair)
        unfinished().erase(name_);
    return true;
}

const char *check_secret(const char *text) {
    return key_of(text) ? nullptr
                        : "Give whsec_ and then 24 to 64 random bytes in base64, as from `openssl rand -base64 32`.";
}

const char *check_size(const char *text) {
    constexpr std::int32_t min_size = 1000;
    return positive_number(text) >= min_size ? nullptr : "Give a number of bytes, from 1000 to 2147483647.";
}

const char *check_seconds(const char *text) {
    return positive_number(text) > 0 ? nullptr : "Give a number of seconds, from 1 to 2147483647.";
}

constexpr std::uint32_t of_secret = TRICKLE_OPTION_OF_USER | TRICKLE_OPTION_SECRET;

constexpr TrickleOption options[] = {{"url", TRICKLE_OPTION_REQUIRED, check_url},
                                     {"max_request_size", 0, check_size},
                                     {"pause_after", 0, check_seconds},
                                     ca_file_option,
                                     {"secret", of_secret | TRICKLE_OPTION_REQUIRED, check_secret},
                                     {"previous_secret", of_secret, check_secret},
                                     user_option,
                                     password_option,
                                     token_option,
                                     cert_file_option,
                                     key_file_option,
                                     {}};

constexpr TrickleDestination destination =
    describe<Connection>(TRICKLE_DELETES | TRICKLE_OLD_ROWS, TRICKLE_FORMAT_JSON, options);

} // namespace

} // namespace trickle::destination::webhook

const TrickleDestination *trickle_destination() {
    return &trickle::destination::webhook::destination;
}
