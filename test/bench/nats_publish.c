/*
 * nats_publish URL SUBJECT [chained]: publishes each line of the input to JetStream, as fast as nats.c's own bulk call
 * can. A chained message has an id and an expected sequence number, as a sync's has.
 */
#include <stdio.h>

#include <nats/nats.h>

int main(int count, char **arguments) {
    natsConnection *connection = NULL;
    jsCtx *jetstream = NULL;
    jsOptions options;
    char *line = NULL;
    size_t room = 0;
    char id[64];
    jsPubOptions chain = {.MsgId = id};
    jsOptions_Init(&options);
    options.PublishAsync.MaxPending = 5000;
    options.PublishAsync.StallWait = 10000;
    if (count < 3 || natsConnection_ConnectTo(&connection, arguments[1]) != NATS_OK ||
        natsConnection_JetStream(&jetstream, connection, &options) != NATS_OK)
        return 1;
    for (ssize_t size; (size = getline(&line, &room, stdin)) > 0; chain.ExpectLastSeq++) {
        snprintf(id, sizeof id, "%048llu", (unsigned long long)chain.ExpectLastSeq);
        if (js_PublishAsync(jetstream, arguments[2], line, (int)size - 1, count > 3 ? &chain : NULL) != NATS_OK)
            return 1;
    }
    return js_PublishAsyncComplete(jetstream, NULL) != NATS_OK;
}
