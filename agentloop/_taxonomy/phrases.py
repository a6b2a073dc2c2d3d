"""Reads error text: the statuses and codes that it quotes, and the phrases that name a cause.

A phrase is a pattern for the output of `plain`. It matches from the start of a word.
"""

from collections.abc import Iterator

from agentloop._taxonomy.evidence import Sign
from agentloop._taxonomy.safe_access import regex

_N = r"(40\d|41\d|42\d|43[1-3]|451|50[0-47]|52\d)(?![\w%]|[.,:/-]\d)"
_REASON = (
    r"(?:(?:client|server) error|bad (?:request|gateway)|unauthori[sz]ed|payment required|forbidden"
    r"|not found|conflict|unprocessable|too many requests|internal server|service unavailable"
    r"|gateway time|request time|proxy auth)"
)
_END = r"(?= ?(?:$|[\n.,:;{(\[)\]\"'-]|from\b|for\b|error\b))"
_LABELLED_STATUS = (
    r"(?i)\b(?:http(?:/[\d.]{1,3}|[ _]?(?:error|status|code|response)){0,2}|status(?:[ _]?code)?"
    r"|(?:error|response)[ _]code|errno|api error|returned error"
    rf"|responded with)[\s:=\"'(\[]{{1,4}}{_N}"
)
_BARE_STATUS = (
    rf"(?i)\b{_N}\W{{1,3}}{_REASON}|\b{_REASON}\W{{1,3}}{_N}|^\W?{_N}{_END}"
    rf"|\bcode['\"]: ?['\"]?{_N}|\b(?:\w{{0,30}}(?:error|exception)|failed(?: with)?"
    rf"|returned(?: an?)?)[\s:(\[]{{1,3}}{_N}{_END}|\bfailed to [a-z ]{{1,60}}: {_N}{_END}"
    rf"|\b(?:error|fail)[^\n]{{0,99}}[:(] ?(401|429|50[234])\b{_END}"
)
_VARIABLE = r"\b[A-Z][A-Z0-9_]{0,60}_(KEY|TOKEN|SECRET|PASSWORD|URL|URI|DSN|HOST|CREDENTIALS)\b"


def plain(text: str) -> str:
    """Lower-case words. Codes become words too, and `envvar` follows a name like `GITHUB_TOKEN`."""
    text = regex(_VARIABLE).sub(r"\g<0> envvar", text)
    text = regex(r"(?<=[a-z])(?=[A-Z])|(?<=API)(?=[A-Z][a-z])|\\n|[_-]").sub(" ", text)
    return regex(r"[`\"*]|(?<!\w)'|'(?!\w)").sub("", text).lower().strip()


def quoted_signs(text: str, *, labelled_only: bool) -> Iterator[tuple[Sign, str]]:
    """The signs that the text quotes, each with the words that it was read from."""
    patterns = (_LABELLED_STATUS,) if labelled_only else (_LABELLED_STATUS, _BARE_STATUS)
    if found := next(filter(None, (regex(each).search(text) for each in patterns)), None):
        status = found[found.lastindex or 0]
        yield ("http", status), found[0] if regex("(?i)http|code").search(found[0]) else status
    words = [] if labelled_only else regex(r"\b[A-Za-z][a-z]*[A-Z_]\w{2,60}").findall(text)
    for word in words[:20]:
        yield ("errno" if regex(r"E[A-Z]+").fullmatch(word) else "code", word), word


_KEY = (
    r"(api ?(key|token|secret)s?|(access|subscription|developer|secret|app|application|consumer"
    r"|auth\w{0,10}) keys?|(access|auth\w{0,10}|bearer|o ?auth2?|security|refresh|bot|integration"
    r"|subscription|server|session) ?tokens?|credentials?|pat|client secret|appid)\b(?! (name|label"
    r"|description)\b)"
)
_CLOSED = (
    r"(suspended|disabled|deactivated|banned|blocked|revoked|expired|lapsed|inactive|cancell?ed)"
)
_BAD = r"(invalid|incorrect|bad|wrong|expired|revoked|missing|unknown|malformed|no valid)"
_IS = r"( (is|are|was|were|has|have|been|may|be|either|provided|given|used|you|envvar))*"
_SERVICE = (
    r"(service|server|api|backend|upstream|gateway|database|system|provider|endpoint|cluster)"
)
_PERIOD = (
    r"(monthly|daily|trial|free|plan|spend(ing)?) ((api|request|usage|call|search|token|tier)s? )*"
)

NOT_SET_UP = (
    rf"({_KEY}|envvar|env(ironment)? var(iable)?s?).{{0,50}}\b(must be (set|provided|configured)"
    r"|(not|n't) (been )?(set|provided|configured|defined)|unset)\b|(envvar"
    r"|env(ironment)? var(iable)?s?\b[\w ,:]{0,40}?)( is| are)? (required|missing|not found|empty)"
    rf"|{_KEY}{_IS} (required|missing|not found|empty)|(no|missing|unable to (locate|find|load)"
    rf"|could not (find|load)|did not find) (\w+ ){{0,2}}{_KEY}(?! (with|named|matches|found (with"
    r"|for)))|(missing|set|define|export|requires?):? (\w+:? ){0,6}(envvar|environment variable)"
    r"|(\w+n't|not) (been |properly |correctly )?configured(?! (for|to|as|with|in)\b)"
    rf"|no (\w+ )?(token|key|{_SERVICE}) configured|^[\w ]*api key envvar$|(token|secret"
    r"|dsn) (is )?not set\b|missing key inputs|could not resolve authentication|misconfigur"
    r"|not enabled (for|on) this (deployment|server|instance|installation)"
    r"|suitable tls ca certificate|client (is |was )?not initiali[sz]ed|(config\w*|check|provide"
    r"|verify)\b[^\n]{0,60}envvar|missing (?!page|next|csrf|sync|reset|clos)\w+ token\W*$"
)
NOT_INSTALLED = (
    r"executable doesn't exist|(cannot|could not) find (\w+ binary|chrom)|only supports chrome vers"
    r"|failed to launch (the )?browser|distribution \w+ is not found|spawn \S+ enoent"
    r"|missing (system )?(dependencies|libraries) to|error while loading shared librar"
)
MISSING_PACKAGE = (
    r"no module named|cannot find (module|package)|is not installed|executable file not f"
    r"|not found (on|in) (the |your |system )?\W?path|command not found|missing (\w+ )?dependency"
)
BAD_KEY = (
    rf"{_BAD}( or \w+)? (\w+ )?(x )?{_KEY}|valid (\w+ ){{0,2}}api key|error validating access token"
    rf"|{_KEY}( (?!for|with|named)[\w.]+){{0,2}}?{_IS} (invalid|not valid|no longer valid|incorrect"
    rf"|rejected|{_CLOSED})|security token included in|token has been (expired or )?revoked"
    r"|missing required parameter: (api )?key\b|check your (\w+ )?(api key|credentials)|(please"
    r"|need to|must) re ?(authenticate|authori[sz]e)"
)
KEY_TROUBLE = (
    rf"{_KEY}[^.\n]{{0,60}}\b({_BAD}|{_CLOSED}|not valid|no longer (valid|active)|rejected|denied"
    rf"|lacks)|(rejected|refused|refresh|{_BAD}|not (contain|have|accept))[^.\n]{{0,20}} {_KEY}"
    rf"|(?<!page |sync |next |tion |load )(?<!reset )(?<!invite )token{_IS}( \w+ or)? (expired"
    r"|revoked)|^(\w+: )*(invalid|expired)( or \w+)? token\W*$|authentication (fail|error|details)"
    rf"|{_BAD}[\w ]{{0,20}} authorization header|authorization failure|invalid auth|not (logged"
    r"|signed) in|re ?authenticate|not authori[sz]ed to use this api|(domain"
    r"|sender) is not verified|check your (\w+ )?token"
)
NO_ACCESS = (
    rf"{_BAD} token|token.{{0,20}}{_BAD}|(key|subscription|trial).{{0,30}}{_CLOSED}"
    r"|api.{0,60}(not enabled|disabled)|not authenticated|authentication required|not subscribed"
    r"|unregistered callers|country.{0,30}not supported|signature.{0,40}(not match|mismatch)"
    r"|verified sender identity"
)
WAY_FORWARD = (
    r"(call|use) (\w+ ){1,5}(first|tool\b)|please reduce (?!.{0,30}(rate|frequency))"
    r"|not (yet )?ready|still (running|processing|pending)|(card|payment) (\w+ ){0,2}(declin|auth)"
)
SHUT_OUT = (
    r"(insufficient|missing|required)( \w+){0,2} scopes?\b|(lacks?|not have"
    r"|needs?).{0,40}\bscopes?\b|your (\w+ )?(account|organi[sz]ation|app|application|key"
    rf"|subscription|trial|licen[sc]e|plan){_IS}( currently| temporarily)? ({_CLOSED}|ended"
    r"|not active)|api.{0,60}not been used in project|(your|from|this"
    r"|client) ip\b.{0,40}(not (\w+ ){0,2}(allow|whitelist|authori|permit)|blocked|banned"
    r"|allow ?list)|(closed|suspended) for non ?payment"
)
NO_PERMISSION = (
    r"not authori[sz]ed to perform|not accessible by|(key|token|app|client|caller"
    r"|integration).{0,30}(does ?n[o']t (have|include|allow)|lacks)|(key|token) is (not (allowed"
    r"|authori[sz]ed|permitted)|read only|restricted)"
)
NEEDS_A_PLAN = (
    r"not (available|included|supported) (on|in|for|with|under) (your|the).{0,20}(plan|tier"
    r"|subscription)|(requires|only available (on|to|for)) (an? )?\w+ (plan|tier|subscription)"
    r"|upgrade your (plan|sub)|your (\w+ ){0,2}(plan|tier) (only|does ?n[o']t) (include|allow"
    r"|support)"
)
ACCOUNT_CLOSED = (
    r"(?<!recipient )(?<!customer )(?<!customer's )(?<!user )(?<!destination )(?<!target )(account"
    rf"|organi[sz]ation|application|project|workspace){_IS} {_CLOSED}"
)
NO_BILLING = (
    r"your credit balance.{0,20}too low|(api|usage) (usage )?limits?.{0,20}regain access"
    r"|billing (hard limit|(account|is|has).{0,50}(disabled|not (been )?(enabled|active)))"
    r"|enable billing|(no|out of|insufficient|not enough) api credits|run out of searches"
)
NO_CREDIT = (
    r"(no|out of|insufficient|not enough)( more| remaining)? (credits|quota)\b"
    rf"|credits.{{0,20}}(exhausted|depleted|used up|run out|exceeded)|{_PERIOD}(quota|limit|cap"
    r"|allowance).{0,30}(exceeded|reached|exhausted|used)|(exceed(ed|s)|reached|exhausted"
    rf"|used)[\w ']{{0,20}}{_PERIOD}(quota|limit|cap|allowance|credits)"
)
QUOTA = (
    r"quota( for \w+ \w+ \w+)?( is| has been)? (exhausted|used up|exceeded)|plan and billing"
    r"|exceeded your (\w+ )?quota|payment required|your plan's|(requests|calls) per (day|month)"
    r"|usage limit (exceeded|reached)"
)
LONG_WINDOW = (
    r"(per|calls ?/|requests ?/) ?(day|month)|this month|upgrade your (plan|account|subscription)"
    r"|(usage|plan).{0,12}limit|insufficient (balance|funds|credit)"
)
SHORT_WINDOW = (
    r"per ?(sec|min|hour)|\w+ ?/ ?(sec|min)|[rt]pm\b|(try again|retry) (in|after|shortly)|slow down"
    r"|concurren"
)
RATE_LIMITED = (
    r"rate ?limit(ed|s? (\w+ ){0,2}(exceeded|reached|hit)| error)|too many (\w+ )?(requests|calls)"
    r"|(exceeded|hit|reached) (\w+ ){0,3}rate ?limit|throttled|requests too (quickly|fast)|(request"
    r"|call)s? limit (reached|exceeded)|excessive requests|abuse detection|202 ratelimit"
)
TOO_LARGE = r"(request|message|payload).{0,12}(too large|larger than max)|reduce (the|your) (?!req)"
CONTENDED = (
    r"unable to (lock row|obtain exclusive access)|(row|database|table) (is )?(currently )?locked"
    r"|deadlock|lock wait time|could not (obtain|acquire|set) (\w+ ){0,2}lock\b|(concurrent"
    r"|timed out).{0,60}(retry|try again)|could not serialize access|(locked|being (modified"
    r"|updated|used)) by another (process|transaction|request|session|operation)"
    r"|another (\w+ )?(operation|request|update).{0,20}in progress|transaction conflict"
    r"|conflict on (tuple|update)|index\.lock: file exists|too much contention|temporarily locked"
    r"|(locked|conflict occurred).{0,40}(please retry|try again)"
)
TRY_LATER = (
    r"(try again|retry)( your request| the request)? (later|shortly|in a (few|moment|minute|little)"
    r"|(in|after) \d+ ?(ms|s\b|sec|min))|(is )?transient: true|try the request again"
)
OUTAGE = (
    rf"{_SERVICE}{_IS}( currently| temporarily)? (unavailable(?! (in|for|on|at)\b)|down\b"
    r"|overloaded|(too )?busy|not responding|unreachable|offline)|(down for|(service|system|site"
    r"|api) is under(going)?) (\w+ )?maintenance|internal server error|bad gateway|gateway time"
    r"|overloaded error|no healthy upstream|not responding|(internal (\w+ )?|server )error(?!: ?\w)"
    r"|(model|service|server|database) (is )?(\w+ )?(load|(re)?start|warm|initiali[sz])ing"
    r"|^\d* ?unavailable"
)
OFFLINE = r"(dis|not )connected\b|(un|not )reachable|(?<!item )(?<!item is )temporarily unavailable"
BAD_ARGUMENTS = (
    r"input validation error|invalid arguments for tool"
    r"|validation errors? for \w+( \w+){0,5} arguments|is a required property|waiting for (locator"
    r"|selector|element|get by)|assertion ?error|file <(string|stdin)>|\d+ failed,? (\d+ passed"
    r"|in \d)|(?<!connection )(build|tests?|compilation|lint) failed|expected status"
)
BAD_REQUEST = (
    r"syntax error|pars(e|ing) (error|exception)|(cannot|could not|failed to) parse|invalid (input"
    r"|argument|param|query|reference|value|format|syntax|regular|date|request)|unknown (column"
    r"|identifier|table|field|function)|validation (error|failed)|bad user input|(soap|s|env"
    r"|soapenv):(client|sender)|violates .{0,20}constraint|already (exists|allocated)"
    r"|duplicate (key|entry)|must be (an? |at |one of|between|less|greater|below|positive)"
)
BAD_LOGIN = (
    r"authentication (failed|failure|required|error)|access denied for user|no password"
    r"|login (failed|was refused|incorrect)|(failed|unable) to authenticate|authorization violation"
    r"|permission denied \((publickey|password)|could not read username|pg hba\.conf|noauth"
    r"|wrongpass|host key verification failed|not found in known hosts|must be logged in"
    r"|requires? authentication|not authenticated|unauthenticated|role \S+ does not exist"
    r"|not permitted to log in|bad auth\b|authentication methods failed"
    r"|username and password not accepted"
)
UNAUTHORIZED = (
    r"(un|not )authori[sz]ed( error| access| request)?"
    r"(\W*$|.{0,40}\b(token|key|credentials|log ?in))"
)
WRONG_PASSWORD = (
    r"(wrong|incorrect|invalid) (\w+ or )?(password|pin|otp|(verification|one time) code)"
)
BAD_CERTIFICATE = (
    r"certificate (verify|verification|has expired|is not|unknown|required|problem)|x509:"
    r"|self signed cert|wrong version number|unknown ca\b|hostname mismatch|does not support ssl"
    r"|err (cert|ssl) |unable to (verify the first|get local issuer) cert|cert has expired"
)
BROWSER_UNREACHABLE = r"err (connection refused|name not|address unreachable|internet disconnected)"
BROWSER_DROPPED = r"err (connection |empty response|timed out)|goto: timeout"
UNREACHABLE = (
    r"connection (to \S+ )?refused|(could ?n[o']t|cannot|can't|unable to|failed to) (connect( to\b"
    r"|\W*$|:)|resolve host|reach (the )?\w* ?(server|service|api|host)|establish)"
    r"|name or service not known|getaddrinfo|name resolution|could not translate host"
    r"|nodename nor servname|no route to host|no such host|network is unreachable"
    r"|connect call failed|could not establish|connection attempts failed|server \S+ was refused"
    r"|actively refused|too many (clients|connections)|slots are reserved|system is (starting"
    r"|shutting|in recovery)|is the server running|can't create a connection|max number of clients"
    r"|queue pool limit|pool (is )?exhausted|host (is )?unreachable|no connection (established"
    r"|available|could)|(server|daemon|service|app\w*) is not running"
)
DROPPED = (
    r"connection (was |has been |is |unexpectedly )?(reset|closed|lost|aborted|terminated|broken"
    r"|error|failed|issue)|closed the connection|broken pipe|epipe|unexpected(ly)? closed"
    r"|lost connection|eof (detected|occurred)|hung up unexpectedly|(network|connect) error"
    r"|protocol banner|socket hang up|fetch failed|server (disconnected|has gone away)"
    r"|max retries exceeded|too many (429|5\d\d) error|(stream|socket|transport) (was |is )?closed"
    r"|remote end closed"
)
TIMED_OUT = (
    r"(?<!session )(?<!hold )(?<!reservation )time(d ?| ?)out\b(?! (must|should|is|value|param|can"
    r"|too))|deadline exceeded|(no response|did not respond|took too long)"
)
MISSING_TABLE = (
    r"no such (table|column)|unknown column|(relation|table|column) [\w. ]+ does(n't| not) ex"
)
SHARED_SESSION = (
    r"concurrent operations are not permitted|session is already flushing|commands out of sync"
    r"|can't be called here; method|this session is in \w+ state|this transaction is (closed"
    r"|inactive)|cannot perform operation: another operation|another command is already in progress"
    r"|called while another coroutine is already waiting|packet sequence number wrong"
    r"|objects created in a thread can only|transaction is already begun on this session"
    r"|cannot start a transaction within a trans|operate on a closed database"
)
FAILED_TRANSACTION = (
    r"current transaction is aborted|transaction has been rolled back due to a previous"
    r"|until (the )?invalid (\w+ )?transaction is rolled back|can't operate on closed transaction"
    r"|an error occurred in the current transaction"
)
ABOUT_THE_TOOL = (
    rf"(?!credential){_KEY}|(our|api|service|gateway|provider) (token|account|key|credentials)"
    r"|envvar|authentication details|(our|your|current|free|pro|paid|workspace('s)?) (plan|tier)"
    r"|(our|your) subscription|billing (is|account)|monthly quota|missing setting|40[12]\b"
)
ABOUT_A_SERVICE = (
    rf"{_SERVICE}.{{0,40}}\b(down|unavailable(?! (in|for|on|at)\b)|error|fail|time|respon|unreach"
    r"|busy|overload|restart)|(no answer|no response|reach|connect|error"
    rf"|time ?out).{{0,30}}{_SERVICE}|not respond|many requests|retry|try again|slow down"
    r"|internal err|(request|connection|read) timed? ?out|timed out after|bad gateway"
)
