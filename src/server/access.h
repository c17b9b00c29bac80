/* Who may use the server. A web page that the user happens to visit may not. */
#pragma once

#include "server/server.h"

/* Each header may be NULL. */

/* A page whose own name has been pointed at this machine would be of the same origin, but still sends that name. */
bool host_is_allowed(const server_options *options, const char *host);
bool origin_is_allowed(const server_options *options, const char *origin, const char *host);
bool key_is_right(const server_options *options, const char *authorization, const char *api_key);
