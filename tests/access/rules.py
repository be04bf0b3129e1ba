"""Who may use each route, page and action: the lowest standing that does. The source has no say in it."""

STANDINGS = ("stranger", "outsider", "viewer", "user", "manager", "admin", "global")


def _rules(**names_by_standing):
    """`a/b,c` stands for `a/b` and `a/c`."""
    rules = {}
    for standing, names in names_by_standing.items():
        for name in names.split():
            head, slash, tails = name.rpartition("/")
            rules |= {head + slash + tail: standing.rstrip("_") for tail in tails.split(",")}
    return rules


_WEBHOOKS = "webhooks/list,create,update,rotate_secret,delete,list_deliveries,send_test,send_again"

# P is a project's prefix. An outsider has signed in, and is no member of that project.
ROUTES = _rules(
    stranger="""
        healthcheck readiness openapi.json api/docs api/server/get_info
        api/auth/list_providers,get_next_redirect api/auth/oidc/authorize,callback
    """,
    outsider="""
        api/runs/list api/fleets/list api/instances/list api/volumes/list api/events/list api/usage/get
        api/files/get_archive_by_hash,upload_archive api/backends/list_types api/projects/list,create,delete
        api/users/list,get_my_user,get_user,refresh_token,refresh_ssh_key
        api/users/public_keys/list,add,delete api/users/tokens/list,create,revoke
    """,
    viewer="""
        P/parameter_sweeps/get
        P/runs/get,wait,list_deployments P/logs/poll P/metrics/job/NAME P/gpus/list P/fleets/list,get
        P/instances/get,get_instance_health_checks P/volumes/list,get P/gateways/list,get P/allowances/list
        P/exports/list P/imports/list api/projects/NAME/get,add_members,remove_members
        P/instances/list_cordoned
    """,
    user="""
        P/runs/get_plan,apply,rollback,run_again,set_priority,stop,delete P/parameter_sweeps/submit,stop
        P/repos/list,get,init,delete,upload_code P/volumes/create,delete
        P/fleets/get_plan,apply,create,add_hosts,remove_hosts,delete,delete_instances
    """,
    manager="api/projects/NAME/set_members",
    admin=f"""
        P/gateways/get_plan,apply,create,delete,set_default,set_wildcard_domain
        P/exports/create,update,delete P/imports/delete P/audit/get,start P/orphans/list,keep,remove
        P/backends/create,update,create_yaml,update_yaml,delete P/backends/NAME/config_info,get_yaml
        P/secrets/list,get,create_or_update,delete P/instances/set_price P/{_WEBHOOKS}
        api/projects/NAME/update P/allowances/set,delete P/instances/cordon,drain,preview_drain,uncordon
    """,
    global_=f"metrics api/users/create,update,delete api/{_WEBHOOKS}",
)

# By the names of their URLs. A row's page is that of a row in the project.
PAGES = _rules(
    stranger="login sso sso_callback",
    outsider="""
        index usage usage_csv offers jsi18n
        core.Project/changelist,add core.Token/changelist,add core.Member/changelist core.Event/changelist
        core.Allowance/changelist runs.ParameterSweep/changelist
        runs.Run/changelist runs.Job/changelist runs.Deployment/changelist fleets.Fleet/changelist
        fleets.Instance/changelist fleets.Launch/changelist fleets.Volume/changelist fleets.Gateway/changelist
        fleets.Export/changelist fleets.ImportedFleet/changelist
    """,
    viewer="""
        runs.ParameterSweep/change
        runs_job_log runs_job_search runs_job_download core.Project/change core.Member/change
        core.Allowance/change
        core.Event/change runs.Run/change runs.Job/change runs.Deployment/change fleets.Fleet/change
        fleets.Instance/change fleets.Launch/change fleets.Volume/change fleets.Gateway/change
        fleets.Export/change fleets.ImportedFleet/change
    """,
    user="apply",
    admin="""
        core.Secret/changelist,add,change backends.Account/changelist,add,change
        fleets.AuditedAccount/changelist,change fleets.Orphan/changelist,change fleets.Export/add
        webhooks.Webhook/changelist,add,change webhooks.Delivery/changelist,change core.Allowance/add
    """,
    global_="""
        core.User/changelist,add,change core.Token/change django_celery_beat.PeriodicTask/changelist,change
    """,
)

ACTIONS = _rules(
    viewer="core.Project/join,leave",
    user="""
        runs.Run/stop,abort,run_again,change_priority,roll_back runs.Deployment/roll_back
        runs.ParameterSweep/stop,abort
        fleets.Fleet/add_hosts,remove_hosts,delete fleets.Instance/remove fleets.Volume/delete
    """,
    manager="core.Project/add_member core.Member/change_role,remove",
    admin="""
        core.Project/delete core.Secret/change_value,delete backends.Account/edit,refresh,delete
        fleets.Fleet/set_price fleets.Instance/set_price fleets.Gateway/make_default,delete
        fleets.Instance/cordon,drain,uncordon
        fleets.AuditedAccount/audit_now fleets.Orphan/keep,remove_now webhooks.Delivery/send_again
        webhooks.Webhook/send_test,edit,switch_on,switch_off,new_secret,delete
        fleets.Export/edit,delete fleets.ImportedFleet/stop_importing core.Allowance/edit,delete
    """,
    global_="""
        core.User/refresh_token,unlink,delete core.Token/revoke
        django_celery_beat.PeriodicTask/change_interval,run_now,pause,resume
    """,
)


def allows(lowest, standing):
    return STANDINGS.index(standing) >= STANDINGS.index(lowest)
